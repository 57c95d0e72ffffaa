"""Data sets as streaming sources. Reading one does not import torch."""
