# MSN with ViT-L/7 on ImageNet.
_base_ = ['./vit_b.py']

model = dict(backbone=dict(arch='large', patch_size=7), mask_ratio=0.7)
train_cfg = dict(max_epochs=200)
