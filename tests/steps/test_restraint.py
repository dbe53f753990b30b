import numpy as np
import pytest
from helpers import overlap

from cellferry.steps import Batches
from cellferry.steps._restraint import Restraint


def restrained(start, bold, floor):
    rows = np.arange(len(start))
    batches = Batches((start,), ("only",), rows)
    return Restraint(start, batches, np.random.default_rng(0), "cpu").apply(start, bold, floor)


@pytest.mark.parametrize("d", [1, 2, 7, 30])
def test_a_rough_move_keeps_its_smooth_part_and_the_neighbours(d):
    rng = np.random.default_rng(d)
    start = rng.normal(size=(1500, d)).astype("f4")
    gap = np.median(np.sort(np.linalg.norm(start[:200, None] - start, axis=2))[:, 15])
    bold = (start + 0.5 + rng.normal(0, 0.25 * gap / d**0.8, start.shape)).astype("f4")
    assert overlap(start, bold) < 0.88
    result = restrained(start, bold, 0.9)
    assert overlap(start, result) > 0.89
    assert (result - start).mean() > 0.45  # going part of the way back would have cost the shift


def test_a_move_that_keeps_the_neighbours_is_left_alone():
    start = np.random.default_rng(0).normal(size=(300, 5)).astype("f4")
    np.testing.assert_array_equal(restrained(start, 2 * start[:, ::-1], 0.99), 2 * start[:, ::-1])


def test_a_scrambling_move_is_taken_back():
    start = np.random.default_rng(0).normal(size=(300, 5)).astype("f4")
    assert overlap(start, restrained(start, start[::-1].copy(), 0.9)) > 0.89
