import doctest

import jax
import numpy as np
import pytest

from dynajax import schedules
from dynajax.schedules import Run


def unroll(table):
    """The size at each step, and whether the step is the first at that size."""
    return [(run.size + i, j == 0) for run in table for i in range(run.sizes) for j in range(run.steps)]


def sizes_of(table):
    return [size for size, _ in unroll(table)]


def random_pairs(seed):
    rng = np.random.default_rng(seed)
    return [(size, int(rng.choice([0, 2, 2, 2, 5]))) for size in range(1, 60) if rng.random() < 0.8]


@pytest.mark.parametrize("make", [schedules.linear, schedules.alternating])
@pytest.mark.parametrize("steps_per_row", [1, 2, 3])
def test_linear_admits_a_row_at_a_fixed_pace(make, steps_per_row):
    schedule = make(start=4, steps_per_row=steps_per_row)
    expected = [np.ceil(t / steps_per_row) for t in range(1, 9 * steps_per_row + 1)]
    assert sizes_of(schedule.table(9)) == expected
    assert (schedule.start, schedule.visit_new) == (4, make is schedules.alternating)


@pytest.mark.parametrize("n", [1, 2, 7, 8, 9, 1000, 10**9])
def test_doubling_halves_back_from_the_whole_set(n):
    sizes = [n]
    while sizes[0] > 1:
        sizes.insert(0, (sizes[0] + 1) // 2)
    assert schedules.doubling().table(n) == tuple(Run(size, size) for size in sizes)


@pytest.mark.parametrize("seed", range(5))
def test_from_table_keeps_every_step(seed):
    pairs = random_pairs(seed)
    table = schedules.from_table(pairs).table(100)
    assert sizes_of(table) == [size for size, steps in pairs for _ in range(steps)]
    assert schedules.total_steps(table) == sum(steps for _, steps in pairs)


def test_from_table_merges_equal_neighbours():
    table = schedules.from_table([(3, 2), Run(4, 2, 5), (9, 2), (11, 2)]).table(100)
    assert table == (Run(3, 2, 7), Run(11, 2))


@pytest.mark.parametrize("batch_size", [2, 7, 16, 500])
@pytest.mark.parametrize(
    "runs",
    [
        [Run(size, 2 + size % 2) for size in range(1, 200)],
        [Run(10, 23), Run(11, 2, 90), Run(101, 1, 3), Run(150, 5, 50)],
        [Run(*pair) for pair in random_pairs(1)],
    ],
)
def test_batches_divide_sizes_and_steps(runs, batch_size):
    table = schedules.from_table(runs).table(200, batch_size)
    batches = [-(-size // batch_size) for size in sizes_of(runs)]
    # A step on a batch stands for batch_size steps on rows, and takes the size of the middle one.
    assert sizes_of(table) == batches[(batch_size - 1) // 2 :: batch_size]
    firsts = [size for size, first in unroll(table) if first]
    assert firsts == sorted(set(firsts))


def test_batches_keep_a_long_run_short():
    table = schedules.from_table([Run(5, 2, 10**9)]).table(10**7, 100)
    assert len(table) <= 3
    assert schedules.total_steps(table) == 2 * 10**7


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.constant(),
        schedules.linear(steps_per_row=3),
        schedules.doubling(),
        schedules.from_table([(5, 4), (6, 2, 3)]),
        schedules.from_table(random_pairs(0)),
    ],
)
def test_locate_matches_a_loop(schedule):
    n, steps = 30, 200
    table = schedule.table(n)
    expected = [(size, first) if size <= n else (n, False) for size, first in unroll(table)]
    expected += [(n, False)] * (steps - len(expected))
    found = jax.jit(jax.vmap(lambda step: schedules.locate(table, n, step)))(np.arange(steps))
    np.testing.assert_array_equal(np.transpose(found), expected)


def test_locate_reaches_a_billion_rows():
    n = 10**9
    size, first = schedules.locate(schedules.linear().table(n), n, 2 * n - 2)
    assert (size, first) == (n, True)


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("start", lambda: schedules.doubling(start=0)),
        ("start", lambda: schedules.linear(start=2.5)),
        ("start", lambda: schedules.linear(start=np.inf)),
        ("start", lambda: schedules.linear(start="3")),
        ("steps_per_row", lambda: schedules.linear(steps_per_row=0)),
        ("steps_per_row", lambda: schedules.linear(steps_per_row=np.inf)),
        ("table", lambda: schedules.from_table([(2, np.inf)])),
        ("table", lambda: schedules.from_table([(np.nan, 1)])),
        ("table", lambda: schedules.from_table([(2,)])),
        ("table", lambda: schedules.from_table([(2, 1, 1, 1)])),
        ("table", lambda: schedules.from_table([2, 1])),
        ("steps_per_row", lambda: schedules.alternating(steps_per_row=1.5)),
        ("table", lambda: schedules.from_table([(0, 1)])),
        ("table", lambda: schedules.from_table([(2, -1)])),
        ("table", lambda: schedules.from_table([(2.5, 1)])),
        ("table", lambda: schedules.from_table([(2, 1, 3), (4, 1)])),
    ],
)
def test_bad_arguments_are_named(cause, call):
    with pytest.raises(ValueError, match=f"^{cause}"):
        call()


def test_docstring_examples():
    assert not doctest.testmod(schedules).failed
