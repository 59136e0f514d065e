# MSN with ViT-S/16 on ImageNet.
# The paper's best 1% score needs model.head.sinkhorn_rounds=0 and me_max_weight=5.
_base_ = ['./vit_b.py']

model = dict(backbone=dict(arch='deit-small', patch_size=16), mask_ratio=0.15)
train_cfg = dict(max_epochs=800)
