# DINOv2 with a small ViT for 32 px images. It learns in minutes on a CPU.
_base_ = ['../ibot/tiny.py']

model = dict(type='DINOv2', head=dict(sinkhorn_rounds=3))
