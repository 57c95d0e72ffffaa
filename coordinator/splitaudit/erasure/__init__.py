"""Takes an erasure request from its filing to its signed receipt."""
