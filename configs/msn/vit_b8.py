# MSN with ViT-B/8 on ImageNet.
_base_ = ['./vit_b.py']

model = dict(backbone=dict(arch='base', patch_size=8), mask_ratio=0.3)
train_cfg = dict(max_epochs=600)
