"""The questions that nodes answer, and the answers that they sign. Nothing here imports torch."""
