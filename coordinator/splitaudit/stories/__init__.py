"""Whole runs, from data to a result."""
