"""With this folder in PYTHONPATH, every Python process gets the simulated GPU."""

import simulated_cuda

simulated_cuda.install()
