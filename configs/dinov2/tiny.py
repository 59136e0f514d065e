# DINOv2 with a small ViT for 32 px images. It learns in minutes on a CPU.
_base_ = ['../ibot/tiny.py']

model = dict(
    type='DINOv2',
    head=dict(num_prototypes=512, teacher_temperature=0.04, sinkhorn_rounds=3),
    momentum=dict(start=0.95),
)
