import doctest
import itertools
import pathlib
import re

import numpy as np
import pytest
import scipy.optimize

from dynajax import schedules, theory
from dynajax.theory import Constants

PAPER = Constants(condition_number=10, initial_error=20, complexity=2)
CONSTANTS = [
    PAPER,
    Constants(),  # The rate at size 1 is 0.
    Constants(condition_number=2.1, initial_error=9),
    Constants(condition_number=2.9, initial_error=1.1),
    Constants(condition_number=3, initial_error=5, speed=0.3),
    Constants(condition_number=500, initial_error=3),
    Constants(condition_number=2, initial_error=0.2),  # Here the best start is above kappa.
]


def steps_at_each_size(schedule, num_rows):
    return {run.size + i: run.steps for run in schedule.table(num_rows) for i in range(run.sizes)}


@pytest.mark.parametrize("constants", CONSTANTS)
def test_equation_16_equals_lemma_11(constants):
    rng = np.random.default_rng(0)
    for steps in [None, 0, 7, 500] * 5:
        sizes = np.sort(rng.choice(np.arange(1, 60), 12, replace=False))
        schedule = schedules.from_table(zip(sizes, rng.integers(0, 9, 12), strict=True))
        initial, rows = theory.bound_terms(schedule, 50, constants, steps)
        assert initial + rows.sum() == pytest.approx(theory.schedule_bound(schedule, 50, constants, steps))


def test_terms_are_equation_19():
    table = {10: 30, 11: 2, 15: 7, 18: 1}
    left = [np.prod([((i - 1) / i) ** t for i, t in table.items() if i >= m]) for m in range(21)]
    initial, rows = theory.bound_terms(schedules.from_table(table.items()), 20, PAPER)
    assert initial == pytest.approx(20 * left[10])
    np.testing.assert_allclose(rows, [2 / ((m - 1) * m) * left[m] for m in range(11, 21)])


@pytest.mark.parametrize(
    ("schedule", "steps", "table"),
    [
        (schedules.linear(), None, [(10, 20), (11, 2), (12, 2), (13, 2)]),
        (schedules.linear(), 23, [(10, 20), (11, 2), (12, 1)]),
        (schedules.alternating(start=12), 30, [(12, 24), (13, 6)]),
        (schedules.linear(start=99), None, [(13, 26)]),
        (schedules.doubling(start=4), None, [(4, 7), (7, 7), (13, 13)]),
        (schedules.constant(), 5, [(13, 5)]),
        (schedules.from_table([(5, 1), (14, 2, 3)]), None, [(5, 1), (13, 6)]),
    ],
)
def test_bound_applies_start_budget_and_clipping(schedule, steps, table):
    expected = theory.schedule_bound(schedules.from_table(table), 13, PAPER)
    assert theory.schedule_bound(schedule, 13, PAPER, steps) == pytest.approx(expected)


@pytest.mark.parametrize("constants", CONSTANTS)
def test_recursion_matches_its_definition(constants):
    sizes = range(1, 21)
    rate = dict(zip(sizes, theory.convergence_rate(sizes, constants), strict=True))
    bound = dict.fromkeys(sizes, constants.initial_error)
    for steps in range(70):
        for n in (1, 4, 20):
            assert theory.recursive_bound(steps, n, constants) == pytest.approx(bound[n], rel=1e-9, abs=0)
        for n in sizes:
            grown = [bound[m] + (n - m) / n * constants.complexity / m for m in range(1, n)]
            bound[n] = min([rate[n] * bound[n], *grown])


@pytest.mark.parametrize("n", [10, 100, 10_000])
def test_one_and_two_passes_meet_the_papers_bounds(n):
    floor, start = theory.statistical_error(n, PAPER), 20 * (10 / n) ** 2
    linear = theory.schedule_bound(schedules.linear(), n, PAPER)
    assert theory.recursive_bound(2 * n, n, PAPER) <= linear * (1 + 1e-12) <= floor + start / 2
    assert theory.recursive_bound(n, n, PAPER) <= 3 * floor + 2 * start


@pytest.mark.parametrize("speed", [1, 0.4])
@pytest.mark.parametrize("ratio", [0.1, 1, 2, np.e, 3, 100, 1e6])
def test_lemma_9_agrees_with_brute_force(ratio, speed):
    n, sizes = 1000, np.linspace(1, 1000, 10_000)
    constants = Constants(initial_error=3 * ratio / n, complexity=3, speed=speed)
    best = sizes[np.argmin(3 / sizes + constants.initial_error * np.exp(-speed * n / sizes))]
    assert theory.best_fixed_size(n, constants) == pytest.approx(best, abs=0.1)


class LeastSquares:
    """Ridge regression on rows of random signs, so that L and the expected risk are known exactly."""

    l2, noise = 0.1, 0.3

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.scales, self.truth = np.geomspace(1, 0.1, 4), self.rng.normal(size=4)
        self.smoothness = self.scales @ self.scales + self.l2
        self.optimum = self.truth * self.scales**2 / (self.scales**2 + self.l2)

    def sample(self, *shape):
        x = self.rng.choice([-1.0, 1.0], (*shape, 4)) * self.scales
        return x, x @ self.truth + self.noise * self.rng.normal(size=shape)

    def fit(self, x, y):
        return np.linalg.solve(x.T @ x / len(y) + self.l2 * np.eye(4), x.T @ y / len(y))

    def risk(self, w, x, y):
        return (np.mean((x @ w - y) ** 2, axis=-1) + self.l2 * w @ w) / 2

    def expected_risk(self, w):
        return (np.sum((self.scales * (w - self.truth)) ** 2) + self.noise**2 + self.l2 * w @ w) / 2


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("n", [50, 500])
def test_lemma_8_bounds_the_initial_error(seed, n):
    problem, origin = LeastSquares(seed), np.zeros(4)
    smoothness, mu = problem.smoothness, problem.l2
    gap = problem.expected_risk(origin) - problem.expected_risk(problem.optimum)
    for x, y in zip(*problem.sample(20, n), strict=True):
        w = problem.fit(x, y)
        sample_gap = problem.risk(origin, x, y) - problem.risk(w, x, y)
        error = smoothness * (w @ w + n / (mu * n + smoothness) * sample_gap)
        assert error <= theory.initial_error(smoothness / mu, gap)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("m", "n"), [(10, 11), (10, 20), (20, 60)])
def test_lemma_10_gives_the_cost_of_growing(seed, m, n):
    problem, draws = LeastSquares(seed), 4000
    old = problem.sample(m)
    w = problem.fit(*old)
    x, y = problem.sample(draws, n)
    x[:, :m], y[:, :m] = old
    added = problem.risk(w, x, y) - problem.risk(w, *old)
    # The lemma is an equality but for its absolute value, so test both sides.
    expected = (n - m) / n * (problem.expected_risk(w) - problem.risk(w, *old))
    assert added.mean() == pytest.approx(expected, abs=4 * added.std() / np.sqrt(draws))


@pytest.mark.parametrize("speed", [1, 0.5])
def test_a_general_optimiser_skips_no_size_and_takes_two_steps(speed):
    constants = Constants(condition_number=10, initial_error=20, complexity=2, speed=speed)
    sizes, budget = np.arange(10, 51), int(90 / speed)

    def log_bound(steps):
        left = np.cumprod(((1 - speed / sizes) ** steps)[::-1])[::-1]
        return np.log(20 * left[0] + 2 / (sizes[1:] * sizes[:-1]) @ left[1:])

    result = scipy.optimize.minimize(
        lambda steps: 1e4 * log_bound(steps),  # Scaled, because the minimum is very flat.
        np.random.default_rng(0).dirichlet(np.ones(len(sizes))) * budget,
        method="SLSQP",
        jac="3-point",
        bounds=[(0, None)] * len(sizes),
        constraints={"type": "eq", "fun": lambda steps: steps.sum() - budget},
        options={"ftol": 1e-10, "maxiter": 1000},
    )
    assert result.success
    last = np.flatnonzero(result.x > 1e-3)[-1]
    assert 15 < last < len(sizes) - 1
    np.testing.assert_allclose(result.x[1:last], 2 / speed, rtol=0.06)
    np.testing.assert_allclose(result.x[1:last], theory.steps_per_size(sizes[1:last], constants), rtol=0.01)

    whole = theory.schedule_bound(theory.optimal_schedule(budget, 50, constants), 50, constants)
    assert 1 <= whole / np.exp(log_bound(result.x)) < 1.001


@pytest.mark.parametrize("constants", CONSTANTS)
@pytest.mark.parametrize("start", [1, 3])
def test_optimal_schedule_beats_every_table_with_its_start(constants, start):
    tables = itertools.combinations_with_replacement(range(start, 7), 5)
    best = min(
        theory.schedule_bound(schedules.from_table(enumerate(np.bincount([start, *t])[1:], 1)), 6, constants)
        for t in tables
    )
    schedule = theory.optimal_schedule(6, 6, constants, start)
    assert theory.schedule_bound(schedule, 6, constants) == pytest.approx(best)


def test_one_pass_warms_up_then_reaches_half_the_rows():
    n = 50_000
    schedule = theory.optimal_schedule(n, n, Constants(condition_number=100, initial_error=50))
    steps = steps_at_each_size(schedule, n)
    assert sum(steps.values()) == n
    assert list(steps) == list(range(100, max(steps) + 1))
    assert steps[100] == pytest.approx(100 * np.log(50 * 100), rel=0.01)
    assert max(steps) == pytest.approx(n / 2, rel=0.02)
    assert len(schedule.table(n)) < 20


def test_rows_and_steps_that_the_table_never_lists_cost_nothing():
    assert theory.recursive_bound(1000, 10**12, PAPER) > theory.recursive_bound(1000, 1000, PAPER)
    assert schedules.total_steps(theory.optimal_schedule(10**12, 100, PAPER).table(100)) == 10**12


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("condition_number", lambda: Constants(condition_number=0.5)),
        ("initial_error", lambda: Constants(initial_error=np.nan)),
        ("complexity", lambda: Constants(complexity=0)),
        ("speed", lambda: Constants(speed=2)),
        ("initial_gap", lambda: theory.initial_error(10, -1)),
        ("size", lambda: theory.convergence_rate([1, 0], PAPER)),
        ("size", lambda: theory.statistical_error(np.inf, PAPER)),
        ("size", lambda: theory.steps_per_size(10, PAPER)),
        ("num_rows", lambda: theory.best_fixed_size(0, PAPER)),
        ("num_rows", lambda: theory.bound_terms(schedules.linear(), 2.5, PAPER)),
        ("schedule", lambda: theory.schedule_bound([(1, 2)], 10, PAPER)),
        ("steps", lambda: theory.recursive_bound(-1, 10, PAPER)),
        ("steps", lambda: theory.optimal_schedule(0, 10, PAPER)),
        ("start", lambda: theory.optimal_schedule(5, 10, PAPER, start=0)),
    ],
)
def test_bad_arguments_are_named(cause, call):
    with pytest.raises(ValueError, match=f"^{cause} must"):
        call()


def test_docstring_examples():
    assert not doctest.testmod(theory).failed


def test_page_examples():
    page = (pathlib.Path(__file__).parents[1] / "docs" / "theory.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
