"""The order of the images, worker processes and the cache."""
