"""This package holds the code that the edge, the server and the coordinator share."""
