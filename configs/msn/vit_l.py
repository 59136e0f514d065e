# MSN with ViT-L/16 on ImageNet.
# The mask ratio is the best of the paper's ablation; it diverges at 0.3 and below.
_base_ = ['./vit_b.py']

model = dict(backbone=dict(arch='large', patch_size=16), mask_ratio=0.5)
train_cfg = dict(max_epochs=600)
