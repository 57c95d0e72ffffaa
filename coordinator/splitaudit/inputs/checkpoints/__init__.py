"""Checkpoints as training scripts really save them."""
