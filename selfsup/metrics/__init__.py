"""Turning features or predictions into scores."""
