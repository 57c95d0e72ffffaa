"""Rules 2: is the knowledge gone? They keep every finding of rules 1, and ask more of a pass."""
