"""This package makes a site from a model, a checkpoint and data, and looks after its keys."""
