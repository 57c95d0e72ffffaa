"""`doctor` says whether a machine can run a node, and what to do if not. It changes nothing."""
