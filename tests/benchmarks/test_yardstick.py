"""The baseline of `make bench` must do the audit's work, or its time would mean nothing."""

import pytest

from speed import yardstick
from splitaudit_common.models.compact import compact_cnn
from support import digits


def test_the_yardstick_gives_the_rows_of_the_audit(site, original):
    model = compact_cnn(10, 1)
    model.load_state_dict(original)
    rows = yardstick.audit(model, "block2.bn", digits("train"), digits("test"))
    audited = site.audit("original").model_dump()["rows"]
    accuracy, drift = yardstick.differences(rows, audited)
    assert len(rows) == 30 and accuracy <= 0.002 and drift <= 0.001
    assert any(row["disagreement"] for row in rows)


def test_a_difference_in_any_row_is_found():
    rows = [
        {"forget": forget, "location": "edge", "forget_accuracy": 0.5, "delta_b_edge": 2.0}
        for forget in (0, 1)
    ]
    others = [rows[1] | {"forget_accuracy": 0.4}, rows[0] | {"delta_b_edge": 3.0}]
    assert yardstick.differences(rows, others) == pytest.approx((0.1, 0.5))
