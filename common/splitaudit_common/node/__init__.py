"""Holds what an edge and the server have in common: both are nodes, which store, serve and measure states."""
