"""The moments and counts that an edge signs for rules 2."""

import numpy as np
import pytest

from splitaudit.judging.rules.v2.knowledge import footprint_left
from splitaudit_common.evidence.answers import PLACEMENTS
from splitaudit_edge import counting
from splitaudit_edge.footprints import footprints
from splitaudit_edge.preprocessing import Augment

LABELS = np.arange(600) % 6


def features(random, means):
    return means[LABELS] + random.normal(size=(len(LABELS), means.shape[1]))


def test_a_footprint_is_the_whitened_distance_from_the_others_span():
    random = np.random.RandomState(0)
    values = features(random, random.normal(size=(6, 20))) @ random.normal(size=(20, 20))
    standard = (values - values.mean(0)) / values.std(0, ddof=1)
    means = np.stack([standard[label == LABELS].mean(0) for label in range(6)])
    scatter = (standard - means[LABELS]).T @ (standard - means[LABELS])
    whitened = means @ np.linalg.cholesky(np.linalg.inv(scatter / 594 + 1e-3 * np.eye(20)))
    for label, squared in enumerate(footprints(values, LABELS).squared[0]):
        first, *rest = np.delete(whitened, label, 0)
        [residual] = np.linalg.lstsq((rest - first).T, whitened[label] - first, rcond=None)[1]
        assert squared == pytest.approx(residual, rel=1e-6)


def test_the_interval_is_as_wide_as_fresh_test_sets_vary():
    random = np.random.RandomState(1)
    before = random.normal(size=(6, 20))
    after = np.vstack([(before[0] + before[1:].mean(0)) / 2, before[1:]])
    found = [
        footprint_left(
            *(footprints(features(random, means), LABELS) for means in (before, after)), [0], 0
        ).claim
        for _ in range(40)
    ]
    assert 0.45 < np.mean([each.value for each in found]) < 0.65
    spread = np.std(np.log([each.value for each in found]))
    assert np.mean([np.log(each.high / each.low) / 3.92 for each in found]) == pytest.approx(spread, rel=0.3)


@pytest.mark.parametrize(
    ("width", "labels", "lacking"),
    [(0, LABELS, "head"), (4, LABELS, "features"), (6, LABELS, "features"), (20, LABELS % 3, "classes"),
     (20, np.where(np.arange(600) < 9, 0, 1 + LABELS), "classes")],
)  # fmt: skip
def test_a_footprint_that_does_not_apply_says_why(width, labels, lacking):
    found = footprints(np.random.RandomState(0).normal(size=(600, width)), labels)
    assert footprint_left(found, found, [0], 0).lacking == lacking


def test_features_that_outnumber_the_samples_still_show_a_lost_class():
    random = np.random.RandomState(2)
    before, spread = random.normal(size=(6, 10)) * 2, random.normal(size=(10, 2000))
    after = np.vstack([before[1:].mean(0), before[1:]])
    wide = [footprints(features(random, means) @ spread, LABELS) for means in (before, after)]
    assert footprint_left(*wide, [0], 0).claim.high < 0.6


def test_unseen_records_are_placed_evenly_however_few_the_test_samples_and_however_many_ties():
    random, labels = np.random.RandomState(0), np.repeat(np.arange(500), 23)
    member = np.arange(len(labels)) % 23 < 20
    found = counting.distribution(labels, member, random.randint(3, size=len(labels)) + 5.0 * labels)
    assert np.array(found.placements) / member.sum() == pytest.approx(np.diff(PLACEMENTS), abs=0.025)
    assert found.yardsticks == pytest.approx(1500)


def test_scaling_a_models_scores_does_not_hide_them_from_calibration():
    odds, usual = np.random.RandomState(0).normal(size=(2, 50))
    assert counting.residuals(100 * odds + 7, usual) == pytest.approx(100 * counting.residuals(odds, usual))


def test_the_attack_takes_what_lies_among_the_test_samples_for_unseen():
    retain, test = np.linspace(5, 9, 50), np.linspace(0, 4, 50)
    assert counting.taken_for_unseen(np.array([-3, 1, 2, 6, 20]), retain, test) == 3
    assert counting.taken_for_unseen(np.array([0.0, 9.0]), np.tile(retain, 40), test) == 1


@pytest.mark.parametrize("pixels", [True, False])
def test_crops_and_flips_are_seeded_shifts_and_mirrors(pixels):
    image = np.arange(1, 49, dtype=np.uint8).reshape(4, 4, 3)
    batch = np.stack([image] * 200) if pixels else np.stack([image.transpose(2, 0, 1)] * 200).astype("f4")
    made, again, other = (Augment(1, True, seed, 0)(batch.copy()) for seed in (3, 3, 4))
    assert (made == again).all() and (made != other).any()
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    wanted = {
        padded[y : y + 4, x : x + 4][:, ::way].tobytes()
        for y in range(3)
        for x in range(3)
        for way in (1, -1)
    }
    assert {
        each.tobytes() for each in (made if pixels else made.transpose(0, 2, 3, 1).astype(np.uint8))
    } == wanted
