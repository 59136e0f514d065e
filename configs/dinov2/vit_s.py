# DINOv2's short recipe with a ViT-S/16. The released ViT-S was distilled instead.
_base_ = ['./vit_l.py']

model = dict(backbone=dict(arch='deit-small'))
