"""From signed counts to measures and verdicts. Nothing here uses torch, the network or a file."""
