# MAE with ViT-H/14 on ImageNet.
_base_ = ['./vit_b.py']

model = dict(backbone=dict(arch='huge', patch_size=14))
