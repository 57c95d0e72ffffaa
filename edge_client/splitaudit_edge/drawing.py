"""`python -m splitaudit_edge.drawing CONFIG SHARE` prints the ids of a seeded share of training records."""

import contextlib
import json
import sys
from pathlib import Path

from splitaudit_common.config import DataConfig
from splitaudit_edge.batching import shuffled
from splitaudit_edge.data.opening import open_source

if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # A user's factory may print.
        train = open_source(DataConfig.model_validate_json(sys.argv[1]), Path.cwd()).train
    rows = shuffled(train.rows, 0)[: round(float(sys.argv[2]) * len(train))].tolist()
    print(json.dumps([str(row if train.paths is None else train.paths[row]) for row in rows]))
