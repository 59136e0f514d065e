# MSN's fine-tuning on CIFAR-10 and CIFAR-100.
_base_ = ['msn.py']

lr = 7.5e-5
auto_scale_lr = dict(base_batch_size=768)
batch_size = 768
epochs = 1000
drop_path_rate = 0.1
layer_decay = 1.0  # The paper gives a layer decay only for ImageNet.
