"""From a model, a checkpoint and data to a site."""
