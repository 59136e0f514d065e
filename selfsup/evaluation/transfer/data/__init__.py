"""Datasets of images with boxes, class maps or depth maps, in common layouts."""
