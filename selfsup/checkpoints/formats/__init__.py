"""Other libraries' weights: one file for each format, which reads and writes it.

Whatever is a plain ResNet or ViT becomes our `ResNet` or `MaskedViT` as it is read, so
that every format can be written from any other.
"""
