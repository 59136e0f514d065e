"""Decoding files into pixels."""
