"""Table 3's methods against plain NumPy loops that visit the same rows."""

import functools
import itertools
import math

import jax
import jax.experimental
import numpy as np
import pytest
import scipy.sparse

import dynajax
from dynajax import Status, _loops, _random, paper, schedules
from dynajax._problems.base import source_of

N, L2, PASSES = 48, 0.25, 4
STEPS = N * PASSES
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 3)) * [1, 0.2, 0.5] + [0, 0.3, 0]
Y = np.where(X[:, 0] + _rng.normal(size=N) > 0, 1.0, -1.0)
WIDE = _rng.normal(size=(N, 200)) * (_rng.random((N, 200)) < 0.01)
L = np.sum(X**2, 1).max() / 4 + L2
KAPPA = math.ceil(L / L2)


@pytest.fixture(autouse=True)
def float64():
    # Older versions of jax have it only in jax.experimental.
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        yield


def logistic(X=X, **settings):
    return dynajax.linear_model(X, Y, "logistic", **{"l2": L2, "intercept": False, **settings})


def recorded(solver, problem, key):
    return dynajax.solve(
        problem, solver, key=key, tol=0, max_passes=PASSES, record=lambda params: params, record_every=1 / N
    )


compiled = jax.jit(recorded, static_argnums=0)


def run(solver, problem=None, seed=0):
    """The result, with every iterate in its history, and the position of each step's row."""
    problem = logistic() if problem is None else problem
    result = compiled(solver, problem, jax.random.key(seed))
    return result, draws(solver.plan(problem).sampler, result.state.seed, result.state.stage.start)


def draws(sampler, seed, start):
    return np.asarray(jax.jit(sampler.draw)(seed, start, np.arange(STEPS, dtype=np.int32)))


@functools.cache
def order():
    return np.asarray(jax.jit(source_of, static_argnums=1)(np.arange(N), N))


def gradient(position, weights, X=X):
    row = order()[position]
    return -Y[row] * X[row] / (1 + np.exp(Y[row] * X[row] @ weights))


def plain_saga(positions, lengths, X=X, l2=L2):
    path, memory = [np.zeros(X.shape[1])], {}
    for position, length in zip(positions, lengths, strict=True):
        direction = new = gradient(position, path[-1], X)
        if position in memory:
            direction = new - memory[position] + np.mean(list(memory.values()), 0)
        memory[position] = new
        path.append(path[-1] - length * (direction + l2 * path[-1]))
    return path


def plain_sgd(positions, lengths, X=X):
    path = [np.zeros(X.shape[1])]
    for position, length in zip(positions, lengths, strict=True):
        path.append(path[-1] - length * (gradient(position, path[-1], X) + L2 * path[-1]))
    return path


def plain_svrg(positions, seed, length, size, most_steps, mixed):
    path = [np.zeros(X.shape[1])]
    while len(path) <= STEPS:
        bits, snapshot = _random.scramble(~seed, len(path) - 1), path[-1]
        batch = (int(_random.below(bits, 0, N)) + np.arange(size)) % N
        mean = np.mean([gradient(position, snapshot) for position in batch], 0)
        path += [snapshot] * size
        for position in positions[len(path) - 1 :][: 1 + int(_random.below(bits, 1, most_steps))]:
            direction = gradient(position, path[-1]) + L2 * path[-1]
            if position in batch or not mixed:
                direction += mean - gradient(position, snapshot)
            path.append(path[-1] - length * direction)
        size = min(3 * size, N)
    return path[: STEPS + 1]


def sizes(start):
    """The paper's M(t), for t = 1, 2, ..."""
    return np.clip(np.ceil(np.arange(1, STEPS + 1) / 2), start, N).astype(int)


def assert_equal_paths(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("solver", "start"), [(paper.dynasaga(), KAPPA), (paper.dynasaga("linear"), KAPPA), (paper.saga(), N)]
)
def test_saga_family_equals_a_plain_loop(solver, start):
    result, positions = run(solver)
    assert_equal_paths(result.history.values.coef, plain_saga(positions, 0.3 / (L + L2 * sizes(start))))
    np.testing.assert_array_equal(result.history.sample_size[:-1], sizes(start))
    assert all(len(set(positions[: t + 1])) <= size for t, size in enumerate(sizes(start)))
    assert (result.passes, result.status) == (PASSES, Status.OUT_OF_BUDGET)


def test_only_alternating_visits_each_row_as_it_joins():
    alternating, linear = (run(paper.dynasaga(name))[1] for name in ("alternating", "linear"))
    assert all(alternating[t] not in alternating[:t] for t in range(2 * KAPPA, 2 * N, 2))
    assert len(set(linear[: 2 * N])) < len(set(alternating[: 2 * N])) == N


def test_each_key_has_its_own_order_of_rows():
    joined = [run(paper.dynasaga(), seed=seed)[1][: 2 * N : 2] for seed in range(2)]
    neighbours = [set(itertools.pairwise(rows)) for rows in joined]
    assert len(neighbours[0] & neighbours[1]) < N // 4


def test_given_constants_replace_the_measured_ones():
    result, positions = run(paper.dynasaga(smoothness=2.0, convexity=0.125), logistic(l2=0.0))
    expected = plain_saga(positions, 0.3 / (2 + 0.125 * sizes(16)), l2=0)
    assert_equal_paths(result.history.values.coef, expected)


def test_a_schedule_and_a_step_of_ones_own():
    schedule = schedules.from_table([(5, 20), (30, 40)])
    result, positions = run(paper.dynasaga(schedule, step_size=lambda size: 2.0 - size / 32))
    expected = np.repeat([5, 30, N], [20, 40, STEPS - 60])
    assert_equal_paths(result.history.values.coef, plain_saga(positions, 2 - expected / 32))


def test_the_intercept_is_a_column_of_ones_with_no_ridge():
    # The problem centres and scales its columns, which the step must undo.
    result, positions = run(paper.sgd(0.05), logistic(intercept=True))
    ones, path = np.column_stack([X, np.ones(N)]), np.column_stack(result.history.values)
    steps = [gradient(*pair, ones) + [L2, L2, L2, 0] * pair[1] for pair in zip(positions, path, strict=False)]
    assert_equal_paths(path[1:], path[:-1] - 0.05 * np.array(steps))


def test_smoothness_is_that_of_the_longest_weighted_row():
    weights = np.arange(N) / np.arange(N).mean()
    state = paper.saga().init(logistic(intercept=True, sample_weight=weights), jax.random.key(0))
    assert state.stage.smoothness == pytest.approx(np.max(weights * (np.sum(X**2, 1) + 1)) / 4 + L2)


@pytest.mark.parametrize(
    ("step_size", "lengths"),
    [(None, 0.1 / (0.1 + L2 * np.arange(1, STEPS + 1))), (0.05, np.full(STEPS, 0.05))],
)
def test_sgd_equals_a_plain_loop(step_size, lengths):
    result, positions = run(paper.sgd(step_size))
    assert_equal_paths(result.history.values.coef, plain_sgd(positions, lengths))


@pytest.mark.parametrize(
    ("solver", "settings"),
    [
        (paper.ssvrg(), (1 / 90, KAPPA, math.ceil(90 * L / L2), False)),
        (paper.ssvrg(0.1, inner_steps=20, smoothness=1.0), (0.1, 4, 20, False)),
        (paper.sgd_svrg(0.25, smoothness=1.0), (0.25, 4, 16, True)),
    ],
)
def test_svrg_equals_a_plain_loop(solver, settings):
    result, positions = run(solver)
    assert_equal_paths(result.history.values.coef, plain_svrg(positions, result.state.seed, *settings))


def test_sparse_rows_give_the_same_iterates():
    problem = logistic(scipy.sparse.csr_array(WIDE))
    assert problem.sparse
    result, positions = run(paper.dynasaga(), problem)
    smoothness = np.sum(WIDE**2, 1).max() / 4 + L2
    lengths = 0.3 / (smoothness + L2 * sizes(math.ceil(smoothness / L2)))
    assert_equal_paths(result.history.values.coef, plain_saga(positions, lengths, WIDE))


@pytest.mark.parametrize("solver", [paper.dynasaga(), paper.sgd_svrg(0.25, smoothness=1.0)])
def test_vmap_over_keys_equals_separate_runs(solver):
    keys = jax.vmap(jax.random.key)(np.arange(3))
    together = jax.jit(jax.vmap(functools.partial(recorded, solver), (None, 0)))(logistic(), keys)
    apart = [run(solver, seed=seed)[0].history.values.coef for seed in range(3)]
    assert_equal_paths(together.history.values.coef, apart)
    assert not np.allclose(apart[0], apart[1])


def test_an_eager_run_equals_a_compiled_one():
    eager, expected = recorded(paper.dynasaga(), logistic(), jax.random.key(0)), run(paper.dynasaga())[0]
    jax.tree.map(assert_equal_paths, eager._replace(state=None), expected._replace(state=None))


@pytest.mark.parametrize("solver", [paper.dynasaga(), paper.ssvrg(0.1, inner_steps=200)])
def test_a_tolerance_is_met(solver):
    result = dynajax.solve(logistic(), solver, tol=1e-10)
    coef = np.asarray(result.params.coef)
    assert result.converged
    assert np.linalg.norm(np.mean([gradient(i, coef) for i in range(N)], 0) + L2 * coef) < 1e-5


def test_overflow_is_reported():
    assert run(paper.sgd(0.05), logistic(l2=1e6))[0].status == Status.DIVERGED


def test_no_ridge_is_refused_where_it_sets_the_method():
    for solver in (paper.dynasaga(), paper.sgd(), paper.ssvrg(), paper.sgd_svrg()):
        with pytest.raises(ValueError, match="l2 > 0"):
            dynajax.solve(logistic(l2=0.0), solver)
    assert run(paper.sgd(), logistic(l2=0.0))[0].status == Status.INVALID_INPUT
    assert run(paper.saga(), logistic(l2=0.0))[0].status == Status.OUT_OF_BUDGET


def test_a_loss_of_unbounded_curvature_needs_smoothness():
    problem = dynajax.linear_model(X, Y + 1, "poisson", l2=L2, intercept=False)
    with pytest.raises(ValueError, match="smoothness="):
        dynajax.solve(problem, paper.dynasaga())


@pytest.mark.parametrize("value", [0, -1.0, np.nan, np.inf, "1"])
@pytest.mark.parametrize(
    ("method", "name"),
    [
        *((method, "step_size") for method in (paper.dynasaga, paper.saga, paper.sgd, paper.ssvrg)),
        (paper.dynasaga, "schedule"),
        (paper.dynasaga, "smoothness"),
        (paper.sgd, "convexity"),
        (paper.sgd_svrg, "inner_steps"),
    ],
)
def test_bad_settings_are_named(method, name, value):
    with pytest.raises(ValueError, match=name):
        method(**{name: value})


@pytest.mark.parametrize("solver", [paper.dynasaga(), paper.sgd(), paper.sgd_svrg()])
def test_steps_are_one_kernel_on_a_cpu_only(solver):
    def steps(problem, state):
        return solver.run_stage(problem, solver.plan(problem), state, state.step + 100)

    problem = logistic()
    traced = jax.jit(steps).trace(problem, jax.eval_shape(solver.init, problem, jax.random.key(0)))
    for platform in ("cpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("xla_cpu_small_call" in text) == (platform == "cpu")


def test_a_loop_that_cannot_be_one_kernel_still_runs():
    def sort_and_add(index, live, values):
        return jax.numpy.sort(values).at[np.array([0, 0])].add(live * 1.0)

    def loop(values):
        return _loops.repeat(sort_and_add, values, np.int32(0), np.int32(2), 1, tiny=True)

    np.testing.assert_array_equal(jax.jit(loop)(np.array([5.0, 1.0, 0.0])), [3, 2, 5])
