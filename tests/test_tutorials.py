import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from public_data import cached_or_skipped

TUTORIALS = sorted(path for path in (Path(__file__).parents[1] / "tutorials").glob("*.py") if path.name != "demo.py")


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.stem)
def test_runs_and_draws(tutorial, tmp_path, monkeypatch):
    shown = []

    def show():
        for figure in map(plt.figure, plt.get_fignums()):
            figure.canvas.draw()
            shown.append(any(ax.has_data() for ax in figure.axes))
        plt.close("all")

    plt.close("all")
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", show)
    monkeypatch.chdir(tmp_path)
    with cached_or_skipped(), plt.rc_context():
        runpy.run_path(str(tutorial), run_name="__main__")
    assert shown, "it drew no figure"
    assert all(shown), "a figure is empty"
    assert not plt.get_fignums(), "a figure was never shown"
    assert not list(tmp_path.iterdir()), "it wrote a file"
