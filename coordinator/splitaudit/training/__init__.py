"""Runs of training across the split, the recipes that describe them, and taking a recipe again."""
