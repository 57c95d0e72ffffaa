"""An edge holds the data and the labels, computes the losses, and counts the results."""
