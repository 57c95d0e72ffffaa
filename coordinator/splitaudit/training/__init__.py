"""Runs training across the split, describes each run in a recipe, and can follow a recipe again."""
