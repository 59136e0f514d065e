"""The same jobs implemented with selfsup and other libraries, timed by `speed.py`."""
