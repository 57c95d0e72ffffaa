"""Rules 2 ask whether the knowledge is gone. They keep every finding of rules 1, and ask more of a pass.

They are released, so their verdicts, their questions and the names of their checks may not change.
"""
