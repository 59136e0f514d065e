# `small_detection`, with masks.
_base_ = ['small_detection.py']

model = dict(masks=True)
