from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import cellferry as cf


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_values_and_literal_names():
    plan = cf.ot.SparseCoupling([[7, 3, 0], [0, 0, 2.5]])
    ax = cf.pl.coupling(
        plan, labels=pd.Series(["$x^$", "_hidden"], name="$y^$"), target_labels=["$z^$", "a", "b"], show=False
    )
    ax.figure.canvas.draw()
    np.testing.assert_allclose(ax.images[0].get_array(), [[0.7, 0.3, 0], [0, 0, 1]])
    assert (texts(ax.get_yticklabels()), texts(ax.get_xticklabels())) == (["$x^$", "_hidden"], ["$z^$", "a", "b"])
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("source: $y^$", "target: labels")
    assert "rows sum to 1" in ax.images[0].colorbar.ax.get_ylabel()
    numbers = {text.get_position(): (text.get_text(), text.get_color()) for text in ax.texts}
    assert numbers == {(0, 0): ("0.70", "white"), (1, 0): ("0.30", "black"), (2, 1): ("1.00", "white")}
    assert texts(ax.child_axes[0].get_yticklabels()) == ["1.60", "0.40"]


def test_a_stored_result_on_given_axes(result):
    own = plt.subplots()[1]
    assert cf.pl.coupling(result(), "type", source="b0", target="b1", normalize="all", ax=own, show=False) is own
    np.testing.assert_allclose(own.images[0].get_array(), np.eye(3) / 3)
    assert (own.get_ylabel(), own.get_xlabel()) == ("source: type in b0", "target: type in b1")
    assert "the table sums to 1" in own.images[0].colorbar.ax.get_ylabel()


@pytest.mark.parametrize("n", [50, 200])
def test_many_long_names_neither_overlap_nor_leave_the_figure(n):
    names = [f"a donor with a rather long name, number {i}" for i in range(n)]
    ax = cf.pl.coupling(cf.ot.SparseCoupling(np.eye(n)), labels=names, show=False)
    ax.figure.canvas.draw()
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) >= 50
        assert not any(first.overlaps(second) for first, second in pairwise(boxes))
        assert min(min(box.x0, box.y0) for box in boxes) >= 0
