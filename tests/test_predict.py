"""Predictions from given parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
import scipy.sparse
from jax.experimental.sparse import BCOO
from scipy.special import expit, softmax

import dynajax

X, Y = reference.dataset("softmax")
NEW = reference.dataset("softmax", n=30, seed=1)[0]
COEF = np.sin(np.arange(27, dtype=np.float32)).reshape(9, 3) / 4
MANY, ONE = dynajax.Params(COEF, np.float32([1, 0, -1])), dynajax.Params(COEF[:, 0], np.float32(0.5))
Z = NEW @ ONE.coef + ONE.intercept


def build(y, loss):
    return dynajax.linear_model(X, y, loss, sample_weight=np.ones(len(X)))


@pytest.mark.parametrize("labels", [(-1, 1), (False, True), (0.5, 2.5), ("cat", "dog"), (3, 2**40)])
def test_two_classes_come_back_as_they_were_spelt(labels):
    problem = build(np.array(labels)[1 - Y % 2], "logistic")
    assert problem.classes == labels
    np.testing.assert_array_equal(problem.predict(ONE, NEW), np.where(Z > 0, labels[1], labels[0]))
    np.testing.assert_allclose(problem.predict_proba(ONE, NEW), expit(np.outer(Z, [-1, 1])), rtol=1e-4)


def test_softmax_columns_follow_the_sorted_labels():
    problem, z = build(np.array(["pear", "apple", "fig"])[Y], "softmax"), NEW @ COEF + MANY.intercept
    assert problem.classes == ("apple", "fig", "pear")
    np.testing.assert_array_equal(problem.predict(MANY, NEW), np.array(problem.classes)[z.argmax(1)])
    np.testing.assert_allclose(problem.predict_proba(MANY, NEW), softmax(z, 1), rtol=1e-4)


@pytest.mark.parametrize(("loss", "link"), [("squared", np.asarray), ("poisson", np.exp), ("gamma", np.exp)])
def test_a_regression_predicts_the_mean_with_its_offset(loss, link):
    offset = np.linspace(-1, 1, len(NEW))
    np.testing.assert_allclose(build(Y + 1, loss).predict(ONE, NEW, offset), link(Z + offset), rtol=1e-4)


@pytest.mark.parametrize(
    "form", [np.ndarray.tolist, pd.DataFrame, jnp.asarray, scipy.sparse.csc_matrix, BCOO.fromdense]
)
def test_forms_of_new_rows(form):
    np.testing.assert_allclose(build(Y % 2, "logistic").decision_function(ONE, form(NEW)), Z, atol=1e-5)


def test_prediction_under_jit():
    problem = build(Y + 10, "softmax")
    np.testing.assert_array_equal(jax.jit(problem.predict)(MANY, NEW), problem.predict(MANY, NEW))


@pytest.mark.parametrize(
    ("rows", "message"),
    [(NEW[:, 1:], "X has 8 columns"), (NEW[0], "X must have shape"), (NEW * np.nan, "NaN")],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        build(Y % 2, "logistic").predict(ONE, rows)


@pytest.mark.parametrize("loss", ["squared", "squared_hinge"])
def test_other_losses_give_no_probabilities(loss):
    with pytest.raises(ValueError, match="probabilities"):
        build(Y % 2, loss).predict_proba(ONE, NEW)
