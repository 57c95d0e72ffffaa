"""Loads, cuts, runs and recalibrates models."""
