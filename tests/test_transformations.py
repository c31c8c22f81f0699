"""`solve` under jit, vmap and grad, and its steps under a scan of one's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import dynajax
from dynajax import Status, penalties

X, Y = reference.dataset("logistic")
ONES = np.ones(len(Y), np.float32)


@jax.jit
def fit(X, y, sample_weight, l2, tol, max_passes):
    problem = dynajax.linear_model(X, y, "logistic", l2=l2, sample_weight=sample_weight)
    return dynajax.solve(problem, tol=tol, max_passes=max_passes)


def fit_with(**changes):
    return fit(
        **{"X": X, "y": Y, "sample_weight": ONES, "l2": 0.01, "tol": 1e-6, "max_passes": 100.0} | changes
    )


def test_building_and_solving_under_jit():
    result = fit_with()
    assert result.converged
    assert reference.Model(X, Y, "logistic", l2=0.01).gap(result.params) < 1e-6


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"max_passes": 1.0}, Status.OUT_OF_BUDGET),
        ({"tol": 1e-30}, Status.PRECISION_LIMIT),
        ({"X": np.where(X.max() == X, np.nan, X)}, Status.INVALID_INPUT),
        ({"y": np.arange(len(Y)) % 3}, Status.INVALID_INPUT),
        ({"y": 0 * Y}, Status.INVALID_INPUT),
        ({"sample_weight": -ONES}, Status.INVALID_INPUT),
        ({"sample_weight": 0 * ONES}, Status.INVALID_INPUT),
        ({"l2": -0.01}, Status.INVALID_INPUT),
        ({"tol": -1.0}, Status.INVALID_INPUT),
    ],
)
def test_under_jit_the_status_carries_the_trouble(change, status):
    result = fit_with(**change)
    assert Status(int(result.status)) == status
    assert not result.converged


def test_traced_labels_need_their_classes():
    def names(y, classes=None):
        return dynajax.linear_model(X, y, "softmax", classes=classes).classes

    with pytest.raises(ValueError, match="classes="):
        jax.eval_shape(names, Y)
    assert len(jax.eval_shape(lambda y: names(y, [0, 1, 2]), Y)) == 3


def test_vmap_over_targets_weights_penalties_and_keys():
    rng = np.random.default_rng(0)
    ys, weights = Y ^ (rng.random((4, len(Y))) < 0.1), rng.poisson(1, (4, len(Y))).astype(np.float32)
    l1s, l2s = np.float32([0, 0.01, 1, 0.01]), np.float32([0.1, 0, 1e-3, -1])

    def member(y, sample_weight, l1, l2, key):
        problem = dynajax.linear_model(X, y, "logistic", l1=l1, l2=l2, sample_weight=sample_weight)
        return dynajax.solve(problem, key=key)

    results = jax.jit(jax.vmap(member))(ys, weights, l1s, l2s, jax.random.split(jax.random.key(0), 4))
    assert results.status.tolist() == [Status.CONVERGED] * 3 + [Status.INVALID_INPUT]
    for i in range(3):
        model = reference.Model(X, ys[i], "logistic", l1=l1s[i], l2=l2s[i], sample_weight=weights[i])
        assert model.gap([np.asarray(part)[i] for part in results.params]) < 1e-6


@pytest.fixture(scope="module")
def tall():
    return dynajax.linear_model(*reference.dataset("logistic", 40_000), "logistic", l2=1e-5)


def test_steps_under_a_scan_are_those_of_solve(tall):
    solver, key = dynajax.dynasaga(), jax.random.key(5)

    @jax.jit
    def run(problem, state):
        return jax.lax.scan(lambda state, _: solver.step(problem, state), state, length=1000)

    state, info = run(tall, solver.init(tall, key))
    result, info = dynajax.solve(tall, key=key), jax.tree.map(np.asarray, info)
    assert state.status == Status.CONVERGED
    np.testing.assert_allclose(state.params.coef, result.params.coef, rtol=1e-4)
    assert info.passes[-1] == pytest.approx(result.passes)
    assert info.sample_size[0] < info.sample_size[-1] == 40_000
    assert (np.diff(info.sample_size) >= 0).all()


def test_a_record_under_jit_is_the_eager_one(tall):
    def history(problem):
        return dynajax.solve(problem, tol=0, max_passes=1.5, record=lambda params: params.coef).history

    for traced, eager in zip(jax.jit(history)(tall), history(tall), strict=True):
        np.testing.assert_allclose(traced, eager, atol=1e-5)


@pytest.mark.parametrize("form", [lambda s: {"l2": s}, lambda s: {"penalty": penalties.L1(s), "l2": s}])
def test_new_values_compile_nothing(form, compilations):
    def run(seed, strength, shift, **settings):
        X, y = reference.dataset("logistic", seed=seed)
        problem = dynajax.linear_model(X, y + shift, "logistic", sample_weight=ONES + seed, **form(strength))
        dynajax.solve(problem, key=keys[seed], **settings)

    keys = [jax.random.key(seed) for seed in range(4)]
    run(0, 0.1, 0)
    with compilations() as compiled:
        run(1, 0, 5, tol=1e-3)
        run(2, np.full(9, 0.01), -1, tol="statistical", max_passes=50)
        run(3, np.float64(1), 0, tol=0, max_passes=2.5)
    assert not compiled


def test_the_count_of_compilations_sees_a_new_program(compilations):
    with compilations() as compiled:
        jax.jit(lambda x: x + 1)(ONES)
    assert len(compiled) == 1


def test_implicit_gradients_match_finite_differences(x64):
    rng = np.random.default_rng(0)
    X, y = reference.dataset("gamma", dtype=float)
    point = {"X": X, "y": y, "l2": 0.05, "sample_weight": rng.uniform(0.5, 2, 400), "offset": rng.random(400)}

    def score(coef, intercept):
        return (coef - 1) @ (coef - 1) + intercept**2

    def fitted_score(arguments):
        return score(*dynajax.solve(dynajax.linear_model(loss="gamma", **arguments), tol=1e-16).params)

    gradient = jax.jit(jax.grad(fitted_score))(point)
    for name, value in point.items():
        step = 1e-3 * value * rng.uniform(-1, 1, np.shape(value))
        ends = [reference.Model(loss="gamma", **point | {name: value + s}).optimum for s in (step, -step)]
        difference = (score(*ends[0]) - score(*ends[1])) / 2
        assert np.sum(gradient[name] * step) == pytest.approx(difference, rel=1e-3), name


def test_a_lasso_is_not_differentiated_in_silence():
    def size(l2):
        return jnp.sum(dynajax.solve(dynajax.linear_model(X, Y, "logistic", l1=0.1, l2=l2)).params.coef)

    with pytest.raises(ValueError, match="smooth objective"):
        jax.eval_shape(jax.grad(size), 0.1)
