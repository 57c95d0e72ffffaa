"""The marks themselves, and how often their test raises a false alarm."""

import numpy as np
import pytest
import torch

from splitaudit import InputError
from splitaudit.judging.rules.v3.marks import judge_marks
from splitaudit_common.evidence.answers import MarkSums
from splitaudit_edge.leaning import Outputs, clipped_sums, differences
from splitaudit_edge.marks import MarkKey
from support import long

RANDOM = np.random.RandomState(0)


def key(number):
    return MarkKey(format=1, secret=f"{number:064x}")


@pytest.mark.parametrize(
    "batch",
    [RANDOM.randint(1, 255, (6, 5, 5, 3), np.uint8), RANDOM.normal(size=(6, 21)).astype("f4")],
    ids=["8 bits", "floats"],
)
def test_a_mark_depends_on_the_key_and_its_own_sample_alone(batch):
    marked = key(1).marked(batch)
    assert marked.dtype == batch.dtype and np.array_equal(key(1).marked(batch[::-2]), marked[::-2])
    assert not np.array_equal(key(2).marked(batch), marked)
    assert np.array_equal(marked >= batch, key(1).marked(batch, -1) <= batch)


def test_the_pattern_of_format_1_never_changes():
    assert key(1).marked(np.full((1, 8), 100, np.uint8)).tolist() == [[108, 108, 92, 108, 92, 108, 108, 108]]


def test_a_key_is_made_once_and_read_as_an_editor_saves_it(tmp_path):
    made = MarkKey.read(file := tmp_path / "key", make=True)
    assert file.stat().st_mode & 0o077 == 0
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes() + b"\r\n")
    assert MarkKey.read(file, make=True) == made
    file.write_text("my password")
    with pytest.raises(InputError, match="the key of the marks") as refusal:
        MarkKey.read(file, make=True)
    assert file.read_text() == "my password" and "my password" not in str(refusal.value)


@long
def test_over_a_thousand_keys_false_alarms_are_within_the_stated_rate():
    """The model never read a mark. It is sharply non-linear, and its scores have heavy tails."""
    torch.manual_seed(0)
    body, head = torch.nn.Sequential(torch.nn.Linear(24, 16), torch.nn.ReLU()), torch.nn.Linear(16, 4)
    samples, tests = (RANDOM.standard_t(2, (count, 24)).astype("f4") for count in (80, 60))
    labels, test_labels = np.arange(80) % 4, np.arange(60) % 4

    @torch.no_grad()
    def outputs(batch):
        features = body(torch.from_numpy(batch)) ** 2
        return Outputs(head(features).double().numpy(), features.double().numpy())

    def sums(number):
        plus, minus = (outputs(key(number).marked(samples, direction)) for direction in (1, -1))
        found = differences(plus, minus, outputs(tests), labels, test_labels)
        return MarkSums(samples=80, sums={name: clipped_sums(values) for name, values in found})

    answers = [sums(number) for number in range(1000)]
    for rate in (0.001, 0.01, 0.1, 0.5):
        alarms = sum(judge_marks([], [answer], [], rate).outcome == "remains" for answer in answers)
        assert alarms <= rate * len(answers)
    assert alarms > 20, "at one in two there must be some, or this would test nothing"
