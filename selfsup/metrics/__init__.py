"""Metrics computed from features or predictions."""
