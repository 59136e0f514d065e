# MAE with ViT-L/16 on ImageNet.
_base_ = ['./vit_b.py']

model = dict(backbone=dict(arch='large'))
