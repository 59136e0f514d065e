"""Read, write and convert checkpoints and pretrained weights."""
