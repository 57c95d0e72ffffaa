"""This package turns the nodes' signed answers into measures and verdicts.

Nothing here uses torch, the network or a file, so `check` can repeat any verdict offline.
"""
