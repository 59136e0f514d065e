"""The training data loader: samplers, worker processes and the image cache."""
