"""Sizes at the limits either work or are refused at once, with the reason."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax import ShapeDtypeStruct

import dynajax


def blank(n, loss="squared", **settings):
    build = functools.partial(dynajax.linear_model, loss=loss, **settings)
    return jax.eval_shape(build, ShapeDtypeStruct((n, 4), np.float32), ShapeDtypeStruct((n,), np.int32))


@pytest.fixture
def ample_memory(monkeypatch):
    memory = psutil.virtual_memory()._replace(total=2**36)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)


def test_a_billion_rows_can_be_traced(ample_memory):
    assert jax.eval_shape(dynajax.solve, blank(10**9)).params.coef.shape == (4,)


def test_more_rows_than_can_be_indexed():
    with pytest.raises(ValueError, match=r"X must have between 1 and [\d,]+ rows"):
        blank(2**31)


def test_more_rows_times_classes_than_fit():
    with pytest.raises(ValueError, match=r"table needs [\d,.]+ GiB.*shard"):
        jax.eval_shape(dynajax.solve, blank(10**9, "softmax", classes=range(1000)))


def test_a_finite_sum_s_table_that_does_not_fit():
    def fit(params, data):
        problem = dynajax.finite_sum(lambda w, x: jnp.sum((w - x) ** 2), params, data)
        return dynajax.solve(problem, dynajax.dynasaga(batch_size=1))

    with pytest.raises(ValueError, match=r"table needs 37,25\d\.\d GiB.*batch_size"):
        jax.eval_shape(fit, ShapeDtypeStruct((10**6,), np.float32), ShapeDtypeStruct((10**7,), np.float32))


@pytest.mark.parametrize("passes", [1000, np.inf])
def test_more_steps_than_can_be_counted(passes):
    solve = functools.partial(dynajax.solve, solver=dynajax.saga(batch_size=1), max_passes=passes)
    with pytest.raises(ValueError, match=r"max_passes can be at most.*32 bits"):
        jax.eval_shape(solve, blank(10**7))


def test_a_schedule_with_more_steps_than_can_be_counted():
    solver = dynajax.dynasaga(dynajax.schedules.linear(steps_per_row=100), batch_size=1)
    with pytest.raises(ValueError, match="steps"):
        jax.eval_shape(functools.partial(dynajax.solve, solver=solver), blank(10**8))


def test_a_single_row():
    result = dynajax.solve(dynajax.linear_model([[2.0]], [3.0], "squared", l2=2.0, intercept=False))
    assert result.converged
    assert result.params == pytest.approx((1, 0), abs=2e-3)


@pytest.mark.parametrize("row", [0, 12_345, 20_010])
def test_every_one_of_a_prime_number_of_rows_counts(row):
    n = 20_011
    X, y = np.zeros((n, 7), np.float32), np.ones(n)
    X[row, 0], y[row] = 1, 1000
    result = dynajax.solve(dynajax.linear_model(X, y, "poisson", sample_weight=y > 0, offset=0 * y))
    assert result.converged
    assert result.params.coef[0] == pytest.approx(np.log(1000), abs=1e-2)
