"""Readers of checkpoint files, one for each format. `reading.READERS` lists them."""
