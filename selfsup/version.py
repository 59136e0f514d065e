"""The version of selfsup."""

__version__ = '0.2.0'
