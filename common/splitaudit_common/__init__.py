"""What the edge, the server and the coordinator share."""
