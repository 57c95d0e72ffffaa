"""Stores erasure requests, and keeps every node in step with them.

Every command relies on this package, since no node may work before it knows what has been erased.
"""
