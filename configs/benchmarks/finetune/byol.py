# BYOL's ImageNet fine-tuning of a ResNet, with all labels. The lr scaling rule is our
# choice.
_base_ = ['../_base_/byol.py']

lr = [0.005, 0.01, 0.02, 0.05, 0.1]
auto_scale_lr = dict(rule='linear', base_batch_size=1024)
epochs = [30, 50]
keep_best = False  # The paper scores the last epoch.
probe_first = False
