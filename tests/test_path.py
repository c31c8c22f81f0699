"""Penalty paths and their held-out losses."""

import numpy as np
import pytest
import reference

import dynajax
from dynajax import penalties

X, Y = reference.dataset("squared")
WEIGHTS = np.arange(len(Y)) % 4 + 0.5
FOLDS = np.array(list("abc"))[np.random.default_rng(0).integers(3, size=len(Y))]
STRENGTHS = [0.01, 5.0, 0.3, 0.001]  # in no order


def build(**settings):
    return dynajax.linear_model(X, Y, "squared", **{"sample_weight": WEIGHTS} | settings)


def model(**settings):
    return reference.Model(X, Y, "squared", **{"sample_weight": WEIGHTS} | settings)


@pytest.mark.parametrize(
    ("fixed", "varied", "meaning"),
    [
        ({}, "l2", {}),
        ({}, "l1", {}),
        ({"l2": 0.1}, "l1", {"l2": 0.1}),
        ({"l1": 0.1}, "l2", {"l1": 0.1}),
        ({"penalty": penalties.NonNegative()}, "l1", {"positive": True}),
    ],
)
def test_each_fit_is_its_penalty_s_optimum(fixed, varied, meaning):
    path = dynajax.path(build(**fixed), **{varied: STRENGTHS})
    assert path.converged.all()
    assert path.held_out_loss.shape == (4, 0)
    for strength, *params in zip(STRENGTHS, *path.params, strict=True):
        assert model(**meaning, **{varied: strength}).gap(params) < 1e-6


def test_strengths_per_column():
    ridges = np.outer(STRENGTHS, np.arange(9))
    for l2, *params in zip(ridges, *dynajax.path(build(), l2=ridges).params, strict=True):
        assert model(l2=l2).gap(params) < 1e-6


def test_held_out_losses_are_those_of_separate_fits():
    path = dynajax.path(build(), l2=STRENGTHS, folds=FOLDS, tol=1e-9)
    for (index, fold), loss in np.ndenumerate(path.held_out_loss):
        held_out = "abc"[fold] == FOLDS
        params = model(l2=STRENGTHS[index], sample_weight=WEIGHTS * ~held_out).optimum
        assert loss == pytest.approx(model(sample_weight=WEIGHTS * held_out).value(params), rel=1e-4)
    assert path.held_out_loss.shape == (4, 3)
    assert model(l2=STRENGTHS[0]).gap([part[0] for part in path.params]) < 1e-6


def test_random_folds_mix_sorted_rows():
    order = np.argsort(Y)
    losses = dynajax.path(dynajax.linear_model(X[order], Y[order], "squared"), l2=[0], folds=4).held_out_loss
    assert 1 < losses.mean() / model(sample_weight=None).minimum < 1.2


def test_new_penalties_and_folds_compile_nothing(compilations):
    dynajax.path(build(), l1=[1.0, 0.1], folds=2)
    with compilations() as compiled:
        dynajax.path(build(), l1=STRENGTHS, folds=3)
    assert not compiled


def test_a_path_costs_at_most_half_of_separate_fits():
    data, ridges = reference.dataset("logistic", 40_000), np.geomspace(1e-2, 1e-6, 20)
    path = dynajax.path(dynajax.linear_model(*data, "logistic"), l2=ridges)
    separate = sum(dynajax.solve(dynajax.linear_model(*data, "logistic", l2=l2)).passes for l2 in ridges)
    assert path.passes.sum() <= separate / 2


def test_a_missed_tolerance_warns():
    with pytest.warns(dynajax.ConvergenceWarning, match="not converged at penalties"):
        path = dynajax.path(build(), l2=STRENGTHS, max_passes=1)
    assert not path.converged.all()
