"""These are the numbers of rules 1. Each repair's own threshold is in repairs.py."""

NEAR_CHANCE = 0.1  # The before-state must be this share of the way from guessing to knowing.
FORGET_DROP = 0.10  # This is the paper's τf.
FEWEST_LOST = 12  # With fewer samples lost, the share that a repair recovers means little.
FORGOTTEN = 0.10  # At most this much forget accuracy may remain.
RETAIN_SHARE_LOST = 0.5
RETAIN_DROP = 0.10
VOID = 0.10  # A repair may cost at most this much retain accuracy.
PARTLY_PHANTOM = 0.25
PROBE_GAP = 0.05
PROBE_GAP_RULED_OUT = 0.10
FEWEST_MEMBERS = 30  # With fewer records, a normal interval around an AUC means little.
SIGNAL_LEFT = 0.5  # A pass shows that less than this share of the membership signal is left.
ONE_SIDE = 0.75  # A side is named only if its repair alone gives this share of the joint recovery.
ABOUT_EQUAL = 0.03  # If two repairs' shares are this close, the simpler one is named.
RETAIN_SAMPLES = 2560
BATCH_SIZE = 128
