"""Readers and writers of weight formats, with one module for each format.

A standard ResNet or ViT is converted to the built-in `ResNet` or `MaskedViT` when it is
read, so that every format can be converted to every other.
"""
