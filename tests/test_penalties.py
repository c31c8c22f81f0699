"""Non-smooth penalties against scikit-learn, SciPy and their optimality conditions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.optimize
from sklearn.linear_model import ElasticNet

import dynajax
from dynajax import penalties

X, Y = reference.dataset("squared")
ONES = np.ones(len(Y))
CENTRED = X - X.mean(0, dtype=float), Y - Y.mean(dtype=float)
GROUPS = np.array([0, 0, 5, 5, 2, 2, 2, 8, 0])


def fit(**settings):
    result = dynajax.solve(dynajax.linear_model(X, Y, "squared", sample_weight=ONES, **settings))
    assert result.converged
    return jax.tree.map(np.asarray, result.params)


def assert_same(coef, expected):
    np.testing.assert_allclose(coef * X.std(0), expected * X.std(0), atol=3e-3)
    np.testing.assert_array_equal(coef == 0, np.abs(expected) < 1e-7)


@pytest.mark.parametrize(("l1", "l2"), [(0.01, 0), (0.2, 0), (0.1, 0.5), (50, 0)])
def test_the_elastic_net_is_scikit_learn_s(l1, l2):
    peer = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-12).fit(*CENTRED)
    assert_same(fit(l1=l1, l2=l2).coef, peer.coef_)


def test_strengths_per_column():
    strengths = {"l1": np.resize([0, 0.05, 30], 9), "l2": np.resize([1, 0], 9)}
    assert_same(fit(**strengths).coef, reference.Model(X, Y, "squared", **strengths).optimum[0])


def test_non_negative_least_squares_is_scipy_s():
    assert_same(fit(penalty=penalties.NonNegative()).coef, scipy.optimize.nnls(*CENTRED)[0])


def test_the_non_negative_lasso_is_scikit_learn_s():
    peer = ElasticNet(0.05, l1_ratio=1, positive=True, tol=1e-12).fit(*CENTRED)
    assert_same(fit(penalty=penalties.NonNegative(0.05)).coef, peer.coef_)


@pytest.mark.parametrize("strength", [0.02, 0.4])
def test_the_group_lasso_drops_whole_groups(strength):
    best = reference.Model(X, Y, "squared", l1=strength, groups=GROUPS).optimum[0]
    assert_same(fit(penalty=penalties.GroupLasso(strength, GROUPS)).coef, best)


def test_the_group_prox_is_exact_for_unlike_steps():
    rng = np.random.default_rng(0)
    prox = jax.jit(penalties.GroupLasso(0.7, GROUPS).prox)
    for _ in range(50):
        step = 10 ** rng.uniform(-4, 4, 9)
        coef = step * rng.standard_normal(9)
        moved = np.asarray(prox(coef, step), float)
        pull = (coef - moved) / step
        for members in (group == GROUPS for group in set(GROUPS)):
            if norm := np.linalg.norm(moved[members]):
                np.testing.assert_allclose(pull[members], 0.7 * moved[members] / norm, atol=1e-4)
            else:
                assert np.linalg.norm(pull[members]) <= 0.7 + 1e-5


class Box(NamedTuple):
    low: float
    high: float

    def value(self, coef):
        return 0.0

    def prox(self, coef, step):
        return jnp.clip(coef, self.low, self.high)


@pytest.mark.parametrize("bounds", [(-0.1, 0.2), (0.05, 0.3)], ids=["around zero", "without zero"])
def test_a_prox_of_one_s_own(bounds):
    coef = fit(penalty=Box(*bounds)).coef
    assert_same(coef, scipy.optimize.lsq_linear(*CENTRED, bounds, method="bvls").x)
    np.testing.assert_array_equal(coef, coef.clip(*bounds))
