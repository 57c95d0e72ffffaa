"""Defines the questions that nodes answer, the answers that they sign, and the names of states and versions.

Nothing here imports torch.
"""
