"""Datasets that provide an image and a label for each index."""
