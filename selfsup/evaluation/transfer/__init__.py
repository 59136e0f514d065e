"""Transfer of a backbone to detection, segmentation and depth estimation."""
