"""Reads the files that users give: checkpoints, and lists of records' ids."""
