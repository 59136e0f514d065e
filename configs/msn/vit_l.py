# MSN with ViT-L/16 on ImageNet.
# The mask ratio is the best in the paper's ablation. Training diverges at 0.3 or less.
_base_ = ['./vit_b.py']

model = dict(backbone=dict(arch='large', patch_size=16), mask_ratio=0.5)
train_cfg = dict(max_epochs=600)
