# BYOL's variant with the first pretraining view, and clipped and penalised logits.
_base_ = ['byol.py']

transforms = [
    *_base_.transforms,
    dict(
        type='BYOLColorJitter',
        brightness=0.4,
        contrast=0.4,
        saturation=0.2,
        hue=0.1,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.2),
    dict(type='BYOLBlur', sigma=(0.1, 2.0)),
]
head = dict(logit_limit=20, logit_penalty=0.01)
