"""Carrying on from a state, from parameters, and with more rows."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import reference
import scipy.sparse

import dynajax

N = 40_000
X, Y = reference.dataset("logistic", N)
MODEL = reference.Model(X, Y, "logistic", l2=1e-5)


def build(X=X, y=Y, l2=1e-5):
    return dynajax.linear_model(X, y, "logistic", l2=l2)


def run(passes, state=None):
    return dynajax.solve(build(), key=jax.random.key(3), tol=0, max_passes=passes, state=state)


def assert_same_run(result, other):
    arrays, others = ({**r.state.arrays(), "work": 0} for r in (result, other))
    for name in arrays:
        np.testing.assert_array_equal(arrays[name], others[name], name)


@pytest.mark.parametrize(("before", "after"), [(0, 1), (0.37, 0.9), (1, 3), (2, 6), (7, 2)])
def test_a_resumed_run_equals_an_uninterrupted_one(before, after):
    first = run(before)
    second = run(after, first.state)
    assert second.passes <= after + 0.01
    assert_same_run(second, run(float(first.passes + second.passes)))


def test_a_state_is_left_intact():
    state = run(1).state
    before = jax.tree.map(np.array, state)
    assert_same_run(run(1, state), run(1, state))
    jax.tree.map(np.testing.assert_array_equal, state, before)


def test_a_state_survives_savez(tmp_path):
    np.savez(tmp_path / "state.npz", **run(1).state.arrays())
    with np.load(tmp_path / "state.npz", allow_pickle=False) as stored:
        assert stored["version"] == 1
        assert_same_run(run(2, stored), run(3))


@pytest.mark.parametrize("form", [lambda state: state, dynajax.State.arrays], ids=["state", "arrays"])
def test_a_state_survives_orbax(form, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", form(run(1).state))
        checkpointer.wait_until_finished()
        assert_same_run(run(2, checkpointer.restore(tmp_path / "state")), run(3))


def test_another_version_is_refused():
    with pytest.raises(ValueError, match="version 1"):
        run(1, run(1).state.arrays() | {"version": np.int32(2)})


@pytest.mark.parametrize(
    "data",
    [reference.dataset("logistic", N, seed=1), (X[::-1], Y[::-1]), (X, 1 - Y), (2 * X, Y), (X[:, 1:], Y)],
    ids=["other rows", "other order", "other labels", "other units", "fewer columns"],
)
def test_a_foreign_state_is_refused(data):
    with pytest.raises(ValueError, match="state belongs to"):
        dynajax.solve(build(*data), state=run(1).state)


def test_a_spoilt_state_is_refused():
    with pytest.raises(ValueError, match="state contains NaN"):
        run(1, run(1).state.arrays() | {"params.coef": np.full(9, np.nan)})


def test_a_loose_fit_can_be_tightened():
    loose = dynajax.solve(build(), tol="statistical")
    tight = dynajax.solve(build(), state=loose.state)
    assert MODEL.gap(tight.params) < 1e-6
    assert tight.passes < dynajax.solve(build()).passes


def test_a_converged_state_is_only_checked():
    assert dynajax.solve(build(), state=dynajax.solve(build()).state).passes <= 1


def test_a_converged_state_does_not_vouch_for_edited_rows():
    edited = X.copy()
    edited[1234:1240] *= -30
    result = dynajax.solve(build(edited), state=dynajax.solve(build()).state)
    assert reference.Model(edited, Y, "logistic", l2=1e-5).gap(result.params) < 1e-6


def test_a_state_serves_another_penalty():
    result = dynajax.solve(build(l2=0.1), state=dynajax.solve(build()).state)
    assert reference.Model(X, Y, "logistic", l2=0.1).gap(result.params) < 1e-6


def test_a_warm_start_begins_at_the_parameters_and_saves_work():
    start = dynajax.solve(build(), params=MODEL.optimum, tol=0, max_passes=0)
    np.testing.assert_allclose(np.append(*start.params), np.append(*MODEL.optimum), atol=1e-6)
    warm = dynajax.solve(build(), params=MODEL.optimum)
    assert MODEL.gap(warm.params) < 1e-6
    assert warm.passes < dynajax.solve(build()).passes


@pytest.mark.parametrize("size", [1, 1e3])
def test_a_bad_warm_start_still_ends_at_the_optimum(size):
    assert MODEL.gap(dynajax.solve(build(), params=(np.full(9, size), -size)).params) < 1e-6


def test_appended_rows_cost_little_more_than_a_pass():
    gaps, half_gaps, passes = [], [], []
    for seed in range(7):
        order, key = np.random.default_rng(seed).permutation(N), jax.random.key(seed)
        half = X[order[: N // 2]], Y[order[: N // 2]]
        old = dynajax.solve(build(*half), key=key, tol="statistical")
        new = dynajax.solve(build(X[order], Y[order]), key=key, tol="statistical", state=old.state)
        gaps.append(MODEL.gap(new.params))
        half_gaps.append(MODEL.gap(reference.Model(*half, "logistic", l2=1e-5).optimum))
        passes.append(new.passes)
    assert np.median(gaps) <= np.median(half_gaps)
    assert np.median(passes) <= 1.25


def test_appended_rows_may_be_unlike_the_old_ones():
    order = np.argsort(X[:, 0] + Y / 4)
    old = dynajax.solve(build(X[order[: N // 2]], Y[order[: N // 2]]))
    assert MODEL.gap(dynajax.solve(build(X[order], Y[order]), state=old.state).params) < 1e-6


def test_a_state_stored_by_version_one_opens_whole():
    rows = np.arange(6000)
    X = np.stack([rows % 7, rows % 11, rows % 13], 1).astype(np.float32)
    problem = dynajax.linear_model(X, (rows * 7919 % 17) < X[:, 0] + 4, "logistic", l2=1e-3)
    with np.load(Path(__file__).parent / "state_version_1.npz") as stored:
        opened = dynajax.solve(problem, tol=0, max_passes=0, state=stored).state.arrays()
        for name in set(stored) - {"work", "status"}:
            np.testing.assert_allclose(opened[name], stored[name], rtol=1e-6, err_msg=name)
        assert dynajax.solve(problem, state=stored).converged


def test_a_sparse_state_stored_by_version_one_opens_whole():
    rows = np.arange(3000)
    columns = np.stack([rows % 7, 7 + rows**2 % 1201, 1300 + rows * 31 % 997], 1).ravel()
    X = scipy.sparse.csr_array((np.ones(9000, np.float32), columns, np.arange(3001) * 3), (3000, 4000))
    problem = dynajax.linear_model(X, (rows * 7919 % 17) < rows % 7 + 4, "logistic", l2=np.full(4000, 1e-3))
    with np.load(Path(__file__).parent / "state_version_1_sparse.npz") as stored:
        opened = dynajax.solve(problem, tol=0, max_passes=0, state=stored).state.arrays()
        expected = dict(stored) | {"stage.trail": stored["weights"]}  # it was stored with no trail
        for name in set(stored) - {"work", "status"}:
            np.testing.assert_allclose(opened[name], expected[name], rtol=1e-5, err_msg=name)
        assert dynajax.solve(problem, state=stored).converged


def test_a_state_whose_weights_are_in_another_order_keeps_its_parameters():
    problem = dynajax.linear_model(*reference.dataset("logistic"), "logistic", l2=1e-3)
    result = dynajax.solve(problem)
    stored = result.state.arrays() | {"weights": result.state.weights[::-1]}
    opened = dynajax.solve(problem, tol=0, max_passes=0, state=stored)
    np.testing.assert_allclose(opened.params.coef, result.params.coef, rtol=1e-6)
