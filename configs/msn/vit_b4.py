# MSN with ViT-B/4 on ImageNet.
_base_ = ['./vit_b.py']

model = dict(backbone=dict(arch='base', patch_size=4), mask_ratio=0.7)
train_cfg = dict(max_epochs=300)
