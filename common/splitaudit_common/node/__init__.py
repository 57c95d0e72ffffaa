"""The node that an edge and the server both are."""
