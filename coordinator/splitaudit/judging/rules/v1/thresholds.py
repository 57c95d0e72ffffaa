"""The numbers of rules 1. Each repair's own threshold is in repairs.py."""

NEAR_CHANCE = 0.1  # of the way from guessing to knowing
FORGET_DROP = 0.10  # τf
FEWEST_LOST = 12  # a smaller drop supports no share
FORGOTTEN = 0.10  # the most forget accuracy that may remain
RETAIN_SHARE_LOST = 0.5
RETAIN_DROP = 0.10
VOID = 0.10  # the most retain accuracy that a repair may cost
PARTLY_PHANTOM = 0.25
PROBE_GAP = 0.05
PROBE_GAP_RULED_OUT = 0.10
FEWEST_MEMBERS = 30  # under this, a normal interval around an AUC means little
SIGNAL_LEFT = 0.5  # a pass shows that less than this share of the membership signal is left
ONE_SIDE = 0.75  # of the joint recovery, for one side to be named
ABOUT_EQUAL = 0.03  # of two repairs' shares, for the simpler to be named
RETAIN_SAMPLES = 2560
BATCH_SIZE = 128
