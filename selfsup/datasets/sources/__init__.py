"""Data sets: an image and a label for each index."""
