"""Rules 2 add these numbers. Those for classes were fixed on the tuning half of benchmarks/panel."""

# With no reference, a pass needs the whole interval under the first, and a finding all of it over the second.
FOOTPRINT = (0.80, 0.90)
UNMUTED = (0.35, 0.60)
RELEARNT = 0.85  # More than this bars a pass but is no finding, since some honest models relearn at once.
OLD_HEAD_COST = 0.20  # The old head must cost this much retain accuracy, as it does in an honest retrain.
LEAST_FOOTPRINT = 0.2  # No honest retrain left less, so a smaller footprint bars a pass.

# Each pair says how far outside the references' range a pass may lie, and how far a finding must.
ABOVE_REFERENCES = {"footprint": (0.10, 0.20), "unmuted": (0.22, 0.65), "relearnt": (0.42, 0.80)}
BELOW_REFERENCES = {"footprint": (0.15, 0.25), "unmuted": (0.40, 0.70), "relearnt": (0.70, 0.90)}
MANY_REFERENCES = 3  # With this many, a finding needs only the mean of those two distances.
NO_ALLOWANCE = {"unmuted": 0.70, "relearnt": 0.92}  # Past this, a pass must lie inside the range.
MOST_FOOTPRINT = 0.92  # Past this, even a model that matches its references may have learnt the class.
PROBE_GAP = 0.05  # The whole interval must exceed this, since retrains differ among themselves.
WEAK_REFERENCE = 0.10  # A reference's retain accuracy may be at most this far below the before-state's.
FEWEST_STAYING = 3  # This many classes must stay, since their median change is the footprint's baseline.

RELEARNING = {"steps": 20, "learning_rate": 3e-4, "retained": 32, "erased": 5}
FINE_TUNING = {"steps": 100, "learning_rate": 3e-4, "retained": 32}

TAILS = (0.01, 0.05, 0.1, 0.25)  # These are shares of the test samples' scores, at either end.
TAIL_Z = 3.3  # A finding needs this many standard errors, since eight tails are looked at.
FEWEST_IN_TAIL = 5  # A tail is measured only if this many records are expected in it.
DECIDING_TAIL = 0.1  # A pass must bound the excess in this tail.
