"""Evaluation of an encoder: protocols, transfer to dense tasks, and reports."""
