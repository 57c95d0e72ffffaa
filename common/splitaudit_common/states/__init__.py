"""Defines states, and keeps them in a node's store with a log of how they were made."""
