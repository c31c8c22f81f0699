import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from dynajax import History, plot

RUN = History(np.array([0.0, 1.0, 4.0]), np.array([2, 4, 8]), np.array([5.0, 3.0, 1.0]))


def points(runs, *args, **kwargs):
    (line,) = plot.gaps(runs, *args, ax=Figure().subplots(), **kwargs).lines
    return line.get_data()


def test_each_run_is_a_labelled_line_on_a_log_axis():
    ax = plot.gaps({"a": RUN, "b": RUN}, base=2)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b"]
    assert (ax.get_xlabel(), ax.get_yscale(), ax.yaxis.get_transform().base) == ("passes", "log", 2)


def test_the_optimum_is_subtracted_and_closed_gaps_are_left_out():
    np.testing.assert_array_equal(points({"a": RUN}, 1.0), [[0, 1, 4], [4, 2, np.nan]])


def test_stacked_runs_are_averaged():
    stacked = History(*(np.stack([leaf, 3 * leaf]) for leaf in RUN))
    np.testing.assert_array_equal(points({"a": stacked}), [[0, 2, 8], [10, 6, 2]])


@pytest.mark.parametrize(("seconds", "expected"), [(2.0, [0, 0.5, 2]), ([1, 2, 3], [1, 2, 3])])
def test_seconds_are_given_in_all_or_for_each_record(seconds, expected):
    np.testing.assert_array_equal(points({"a": RUN}, seconds={"a": seconds})[0], expected)


@pytest.mark.parametrize(
    ("cause", "history", "seconds"),
    [
        ("record=", None, None),
        ("one number", RUN._replace(values=np.ones((3, 2))), None),
        ("one number", RUN._replace(values={"loss": RUN.values}), None),
        ("no entry", RUN, {"b": 1.0}),
    ],
)
def test_bad_runs_are_named(cause, history, seconds):
    with pytest.raises(ValueError, match=cause):
        points({"a": history}, seconds=seconds)


def test_the_package_does_not_import_matplotlib():
    code = "import sys, dynajax; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
