"""The same jobs, done by selfsup and by its peers. `speed.py` times them."""
