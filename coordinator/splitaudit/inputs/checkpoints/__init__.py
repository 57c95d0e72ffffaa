"""This package reads checkpoints in the many forms in which training scripts save them."""
