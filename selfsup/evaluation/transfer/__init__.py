"""Putting a backbone under a detector, a segmenter or a depth head."""
