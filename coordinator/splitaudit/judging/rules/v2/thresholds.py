"""The numbers that rules 2 add. Those for classes were fixed on the tuning half of benchmarks/panel."""

# With no reference, a pass needs the whole interval under the first, and a finding all of it over the second.
FOOTPRINT = (0.80, 0.90)
UNMUTED = (0.35, 0.60)
RELEARNT = 0.85  # which bars a pass, but finds nothing: some honest models relearn at once
OLD_HEAD_COST = 0.20  # in retain accuracy. A retrain from another seed loses more
LEAST_FOOTPRINT = 0.2  # no retrain left less

# How far outside the references' range a pass may lie, and how far a finding must.
ABOVE_REFERENCES = {"footprint": (0.10, 0.20), "unmuted": (0.22, 0.65), "relearnt": (0.42, 0.80)}
BELOW_REFERENCES = {"footprint": (0.15, 0.25), "unmuted": (0.40, 0.70), "relearnt": (0.70, 0.90)}
MANY_REFERENCES = 3  # with so many, a finding needs only the mean of those two
NO_ALLOWANCE = {"unmuted": 0.70, "relearnt": 0.92}  # past this, a pass must lie inside the range
MOST_FOOTPRINT = 0.92  # past this, even a model that matches its references may be one that learnt the class
PROBE_GAP = 0.05  # which the whole interval must exceed, since retrains differ among themselves
WEAK_REFERENCE = 0.10  # in retain accuracy, below the before-state
FEWEST_STAYING = 3  # classes, whose median change is the footprint's baseline

RELEARNING = {"steps": 20, "learning_rate": 3e-4, "retained": 32, "erased": 5}
FINE_TUNING = {"steps": 100, "learning_rate": 3e-4, "retained": 32}

TAILS = (0.01, 0.05, 0.1, 0.25)  # shares of the test samples' scores, at either end
TAIL_Z = 3.3  # for a finding, since eight tails are looked at
FEWEST_IN_TAIL = 5  # records that are expected there
DECIDING_TAIL = 0.1  # the one that a pass must bound
