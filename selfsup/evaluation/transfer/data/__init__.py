"""Images with boxes, class maps or depth maps, in the layouts that people have."""
