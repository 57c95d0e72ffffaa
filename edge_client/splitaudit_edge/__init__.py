"""The edge process: data, labels, losses and counts."""
