"""Small dense problems with answers in closed form, of the kinds that trip first-order solvers."""

import jax
import numpy as np
import pytest
import reference
from scipy.special import expit, logit

import dynajax

# Two groups of 50 rows, at x = 0 and x = 1, with 10 and 35 positive labels.
X = np.repeat([0.0, 1.0], 50)
Y = np.concatenate([np.arange(50) < 10, np.arange(50) < 35]).astype(int)
LEVEL, SLOPE = logit(0.2), logit(0.7) - logit(0.2)


def fit(X, y, loss="logistic", sample_weight=None, offset=None, seed=0, **penalties):
    problem = dynajax.linear_model(**reference.padded(X, y, sample_weight, offset), loss=loss, **penalties)
    result = dynajax.solve(problem, key=jax.random.key(seed))
    coef, columns = np.asarray(result.params.coef), np.size(X) // len(y)
    assert result.converged
    assert not coef[columns:].any()
    return coef[:columns].squeeze(), np.asarray(result.params.intercept)


def near(*values):
    return pytest.approx(tuple(map(float, values)), rel=5e-3, abs=0)


@pytest.mark.parametrize("unit", [1, 1e-12, 1e-6, 1e6, 1e12])
def test_the_units_of_x_do_not_matter(unit):
    assert fit(X * unit, Y) == near(SLOPE / unit, LEVEL)


@pytest.mark.parametrize("unit", [1e-10, 1e-4, 1e4, 1e10])
def test_the_units_of_y_do_not_matter(unit):
    assert fit(X, Y * unit, "squared") == near(0.5 * unit, 0.2 * unit)


def test_a_column_of_years():
    assert fit(X + 2024, Y) == near(SLOPE, LEVEL - 2024 * SLOPE)


def test_a_target_far_from_zero():
    slope, level = fit(X, Y + 1000, "squared")
    assert (slope, level - 1000) == near(0.5, 0.2)


def test_a_tiny_column_counts_beside_a_huge_one():
    noise = np.repeat([-1e6, 1e6], 100)
    coef, level = fit(np.column_stack([np.tile(X, 2) * 1e-6, noise]), np.tile(Y, 2))
    assert (coef[0], level) == near(SLOPE * 1e6, LEVEL)
    assert abs(coef[1]) < 5e-9


def test_the_ridge_weighs_against_the_mean_loss_and_spares_the_intercept():
    slope = 0.125 / (0.25 + 0.75)  # covariance over variance plus ridge
    assert fit(X, Y + 7, "squared", l2=0.75) == near(slope, 7.45 - slope / 2)


@pytest.mark.parametrize("size", [1e3, 1e6])
def test_a_huge_row_on_the_right_side_changes_nothing(size):
    assert fit(np.append(X, size), np.append(Y, 1)) == near(SLOPE, LEVEL)


def test_redundant_columns_leave_the_predictions_alone():
    columns = np.column_stack([X, 1 - X, 3 * X, np.full(100, -8.0)])
    coef, level = fit(columns, Y)
    np.testing.assert_allclose(columns @ coef + level, LEVEL + SLOPE * X, atol=5e-3)


@pytest.mark.parametrize("slope", [3.0, 12.0])
def test_a_weak_ridge_holds_separable_classes(slope):
    coef, level = fit([-1, 1], [0, 1], l2=expit(-slope) / slope)
    assert (coef, level) == pytest.approx((slope, 0), abs=5e-3)


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_weights_count_like_repeated_rows(unit):
    weights = unit * np.array([10, 40, 35, 15])
    assert fit([0, 0, 1, 1], [1, 0, 1, 0], sample_weight=weights, l2=0.02) == near(*fit(X, Y, l2=0.02))


def test_a_row_without_weight_may_hold_anything():
    weights = np.append(np.ones(100), 0)
    assert fit(np.append(X, 1e15), np.append(Y, 0), sample_weight=weights) == near(SLOPE, LEVEL)


def test_poisson_with_a_large_column_and_large_counts():
    found = fit([0, 0, 900, 900], [2, 4, 5e5, 7e5], "poisson", offset=np.zeros(4))
    assert found[0] == pytest.approx(np.log(2e5) / 900, rel=0.05)
    assert 900 * found[0] + found[1] == pytest.approx(np.log(6e5), abs=1e-3)


@pytest.mark.parametrize("unit", [1, 1e-20, 1e20])
def test_poisson_offsets_turn_counts_into_rates(unit):
    exposure = unit * np.array([1, 3, 4, 1])
    slope, level = fit([0, 0, 1, 1], [2, 4, 33, 12], "poisson", offset=np.log(exposure))
    assert (slope, level + np.log(unit)) == near(np.log(6), np.log(1.5))


def test_softmax_recovers_each_group_s_shares():
    counts = np.array([[5, 15, 30], [24, 20, 6]])
    coef, level = fit(X, np.repeat([7, 8, 20] * 2, counts.ravel()), "softmax")
    np.testing.assert_allclose(jax.nn.softmax(np.stack([level, coef + level])), counts / 50, atol=1e-3)


@pytest.mark.parametrize("unit", [1e-5, 1, 1e5])
def test_the_lasso_moves_each_group_s_rate_by_twice_its_strength(unit):
    assert fit(X * unit, Y, l1=0.05 * unit) == near((logit(0.6) - logit(0.3)) / unit, logit(0.3))


@pytest.mark.parametrize("seed", range(5))
def test_a_strong_lasso_leaves_an_exact_zero_and_the_right_intercept(seed):
    assert fit(X, np.arange(100) == 99, l1=0.1, seed=seed) == near(0, logit(0.01))


@pytest.mark.parametrize("seed", range(10))
def test_the_elastic_net_does_not_stop_at_its_start(seed):
    # The covariance is 3 and the variance 2.
    assert fit([-1, -1, 2], [0, 0, 4.5], "squared", l1=2.0, l2=0.5, seed=seed) == near(0.4, 1.5)


def test_the_lasso_s_threshold_is_sharp():
    assert fit(X, Y, "squared", l1=0.1251)[0] == 0
    assert fit(X, Y, "squared", l1=0.12)[0] == pytest.approx(0.02, abs=1e-3)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_and_misplaced_decimal_points(loss, seed):
    rng, n = np.random.default_rng(seed), 40_000
    columns = (rng.pareto([1.1, 1.5, 3], (n, 3)), rng.lognormal(0, [0.5, 1.5, 3], (n, 3)), rng.random((n, 3)))
    X = np.hstack(columns).astype(np.float32)
    y = rng.poisson(np.exp(np.log1p(X) @ np.resize([0.25, -0.3], 9)))
    X[rng.integers(n, size=4), [2, 3, 7, 8]] *= 100
    result = dynajax.solve(dynajax.linear_model(X, y, loss))
    assert result.converged
    assert reference.Model(X, y, loss).gap(result.params) < 1e-6
