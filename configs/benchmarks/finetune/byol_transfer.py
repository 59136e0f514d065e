# BYOL's fine-tuning on the transfer sets: a grid of 56 runs, then one on all labels.
_base_ = ['../_base_/byol.py']

lr = [10 ** (n / 2 - 4) for n in range(7)]
weight_decay = [0.0, *(10 ** (n / 2 - 6) for n in range(7))]
decay_over_lr = True
auto_scale_lr = dict(rule='linear', base_batch_size=256)
batch_size = 256
epochs = None
steps = 20000
bn_by_epoch = True
refit = True
keep_best = False  # The paper scores the last epoch.
probe_first = False
