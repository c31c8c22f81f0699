"""Any per-example loss over pytrees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import dynajax

N = 5003
X, Y = reference.dataset("logistic", N)
ONES = np.ones(N)
START = {"layer": (np.zeros((2, 2), np.float32), np.zeros(5, np.float32)), "bias": np.float32(0)}


def flat(params):
    return jnp.append(*params["layer"]), params["bias"]


def logistic(params, example):
    coef, bias = flat(params)
    z = example["x"] @ coef + bias
    return jax.nn.softplus(jnp.where(example["label"], -z, z))


def build(X=X, start=START, l2=0.0, sample_weight=ONES):
    return dynajax.finite_sum(logistic, start, {"x": X, "label": Y > 0}, l2, sample_weight=sample_weight)


def fit(problem, **settings):
    result = dynajax.solve(problem, **settings)
    assert result.converged
    return flat(result.params)


def test_the_fit_has_the_structure_of_the_start():
    params = dynajax.solve(build()).params
    assert jax.tree.map(jax.typeof, params) == jax.tree.map(jax.typeof, START)
    assert reference.Model(X, Y, "logistic").gap(flat(params)) < 1e-6


@pytest.mark.parametrize("seed", range(6))
def test_features_need_no_scaling(seed):
    rng = np.random.default_rng(seed)
    features = X + 30 * (seed % 2) * X.std(0)
    features[:, 0] = np.exp(2 * X[:, 0] / X[:, 0].std())
    features = (features * 10 ** rng.uniform(-4, 4, 9)).astype(np.float32)
    assert reference.Model(features, Y, "logistic").gap(fit(build(features))) < 1e-6


def test_ridges_by_leaf_and_sample_weights():
    weights, l2 = np.arange(N) % 3, {"layer": (0.5, np.arange(5.0)), "bias": 0.0}
    model = reference.Model(X, Y, "logistic", l2=np.r_[[0.5] * 4, :5], sample_weight=weights)
    assert model.gap(fit(build(l2=l2, sample_weight=weights))) < 1e-6


def test_one_ridge_covers_every_parameter():
    model = reference.Model(np.column_stack([X, ONES]), Y, "logistic", l2=0.1, intercept=False)
    assert model.gap((np.append(*fit(build(l2=0.1))), 0)) < 1e-6


@pytest.mark.parametrize("distance", [1, 100])
def test_a_start_far_from_the_optimum(distance):
    start = jax.tree.map(lambda leaf: leaf + distance, START)
    assert reference.Model(X, Y, "logistic").gap(fit(build(start=start))) < 1e-6


def test_a_resumed_run_equals_an_uninterrupted_one():
    state = dynajax.solve(build(), tol=0, max_passes=1).state
    resumed, whole = (
        dynajax.solve(build(), tol=0, **settings).params
        for settings in ({"max_passes": 2, "state": state.arrays()}, {"max_passes": 3})
    )
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)


def test_a_loss_that_is_not_finite_at_the_start_is_refused():
    with pytest.raises(ValueError, match="not finite at the start"):
        dynajax.solve(build(X * 1e30, jax.tree.map(lambda leaf: leaf + 1e30, START)))


def lookup(table, example):
    index, value = example
    return (table[index] - value) ** 2 / 2


def test_thousands_of_parameters_with_integer_data():
    rng, size = np.random.default_rng(0), 1500
    index = np.minimum(rng.geometric(0.003, N), size) - 1
    values = np.sin(index) + rng.standard_normal(N)
    result = dynajax.solve(dynajax.finite_sum(lookup, np.zeros(size), (index, values), l2=1e-4))
    best = np.bincount(index, values, size) / (np.bincount(index, minlength=size) + 1e-4 * N)

    def objective(table):
        return lookup(table, (index, values)).mean() + 1e-4 * table @ table / 2

    assert result.converged
    assert objective(np.asarray(result.params, float)) == pytest.approx(objective(best), rel=1e-6)
