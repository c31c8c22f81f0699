"""Bad input raises a ValueError that names the argument and the cause."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
import scipy.sparse

import dynajax
from dynajax import losses, penalties

X, Y = reference.dataset("logistic")
ONES = np.ones(len(Y))


def spoilt(array, value):
    array = array.astype(float)
    array.flat[-2] = value
    return array


def wide(value):
    return scipy.sparse.coo_array(([1.0, value], ([0, 7], [3, 4000])), (len(Y), 5000))


MODELS = {
    "NaN in X": ({"X": spoilt(X, np.nan)}, "X contains NaN"),
    "infinity in X": ({"X": spoilt(X, -np.inf)}, "X contains NaN or infinity"),
    "NaN in a JAX X": (lambda: {"X": jnp.asarray(spoilt(X, np.nan))}, "X contains NaN"),
    "NaN in a float16 X": ({"X": spoilt(X, np.nan).astype(np.float16)}, "X contains NaN"),
    "NaN in a sparse X": ({"X": wide(np.nan)}, "X contains NaN"),
    "X beyond float32": ({"X": spoilt(X, 1e60)}, "X has values too large for float32"),
    "missing in a frame": ({"X": pd.DataFrame(spoilt(X, np.nan)).convert_dtypes()}, "X .*(missing|NaN)"),
    "masked X": ({"X": np.ma.masked_greater(X, 3)}, "X has masked"),
    "text in X": ({"X": pd.DataFrame(X).assign(town="Bern")}, "X must hold numbers"),
    "complex X": ({"X": X + 1j}, "X must hold real numbers"),
    "ragged X": ({"X": [[1, 2], [3]]}, "X is not a rectangular"),
    "flat X": ({"X": X[:, 0]}, r"X must have shape \(rows, columns\)"),
    "no rows": ({"X": X[:0], "y": Y[:0]}, "X must have between 1 and"),
    "no columns": ({"X": X[:, :0]}, "X has no columns"),
    "short y": ({"y": Y[1:]}, r"y must have shape \(400,\).*399"),
    "one-hot y": ({"y": np.eye(2)[Y], "loss": "softmax"}, "y must have shape"),
    "NaN label": ({"y": spoilt(Y, np.nan)}, "y contains NaN"),
    "NaN target": ({"y": spoilt(Y, np.nan), "loss": "squared"}, "y contains NaN"),
    "missing label": ({"y": ["a", "b", "a", None] * 100}, "y has missing labels"),
    "text target": ({"y": ["a", "b"] * 200, "loss": "squared"}, "y must hold real numbers"),
    "three labels": ({"y": spoilt(Y, 2)}, "two distinct labels.*softmax"),
    "one label": ({"y": ONES}, "only one class"),
    "one label for softmax": ({"y": ONES, "loss": "softmax"}, "only one class"),
    "one label with weight": ({"sample_weight": Y}, "only one class.*sample_weight"),
    "continuous labels": ({"y": X[:, 0], "loss": "softmax"}, "y has continuous values"),
    "label outside classes": ({"loss": "softmax", "classes": [1, 2]}, "not in classes"),
    "negative count": ({"y": -Y, "loss": "poisson"}, "y must not be negative"),
    "no counts": ({"y": 0 * Y, "loss": "poisson"}, "y is all zero"),
    "no counts with weight": ({"loss": "tweedie", "sample_weight": 1 - Y}, "y is all zero"),
    "zero for gamma": ({"loss": "gamma"}, "y must be positive"),
    "unknown loss": ({"loss": "hinge"}, "loss must be one of.*squared_hinge"),
    "loss class": ({"loss": losses.Huber}, "loss must be"),
    "negative weight": ({"sample_weight": spoilt(ONES, -1)}, "sample_weight must not be negative"),
    "infinite weight": ({"sample_weight": spoilt(ONES, np.inf)}, "sample_weight contains"),
    "no weight": ({"sample_weight": 0 * ONES}, "sample_weight is zero"),
    "short weights": ({"sample_weight": ONES[1:]}, "sample_weight must have shape"),
    "offset of log(0)": ({"offset": spoilt(ONES, -np.inf)}, "offset contains"),
    "flat softmax offset": ({"offset": ONES, "loss": "softmax"}, r"offset must have shape \(400, 2\)"),
    "negative l2": ({"l2": -1e-3}, "l2 must not be negative"),
    "NaN l2": ({"l2": np.nan}, "l2 contains NaN"),
    "negative l1": ({"l1": spoilt(np.ones(9), -1)}, "l1 must not be negative"),
    "short l1": ({"l1": np.ones(8)}, r"l1 must be one number or have shape \(9,\)"),
    "l1 and penalty": ({"l1": 0.1, "penalty": penalties.NonNegative()}, "l1 or penalty, not both"),
    "penalty by name": ({"penalty": "l1"}, "penalty must be.*value and prox"),
    "negative strength": ({"penalty": penalties.NonNegative(-1.0)}, "strength must not be negative"),
    "short groups": ({"penalty": penalties.GroupLasso(1.0, [0, 1])}, "groups must hold one integer"),
    "large groups": ({"penalty": penalties.GroupLasso(1.0, np.arange(1, 10))}, "groups must lie in"),
    "uneven group": ({"penalty": penalties.GroupLasso(np.arange(9), [0] * 9)}, "same within each group"),
}


@pytest.mark.parametrize(("change", "message"), MODELS.values(), ids=MODELS)
def test_linear_model(change, message):
    arguments = {"X": X, "y": Y, "loss": "logistic"} | (change() if callable(change) else change)
    with pytest.raises(ValueError, match=message):
        dynajax.linear_model(**arguments)


@pytest.mark.parametrize("name", ["X", "y", "sample_weight", "offset"])
def test_one_nan_in_a_long_jax_array(name):
    # XLA's minimum and maximum of a long array can lose a NaN.
    X, y = reference.dataset("squared", 40_000)
    arguments = {"X": X, "y": y, "sample_weight": 1 + 0 * y, "offset": y / 2}
    arguments[name] = jnp.asarray(spoilt(arguments[name], np.nan))
    with pytest.raises(ValueError, match=f"{name} contains NaN"):
        dynajax.linear_model(loss="squared", **arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"problem": (X, Y)}, "problem must come from"),
        ({"solver": "saga"}, "solver must be"),
        ({"solver": dynajax.saga}, "solver must be"),
        ({"key": 42}, "key"),
        ({"tol": -1e-3}, "tol must be"),
        ({"tol": np.nan}, "tol must be"),
        ({"tol": [1e-3, 1e-4]}, "tol .*must be.* single number"),
        ({"tol": "auto"}, "tol must be a number or 'statistical'"),
        ({"max_passes": -1}, "max_passes must be"),
        ({"max_passes": np.nan}, "max_passes must be"),
        ({"record_every": 0}, "record_every must be"),
        ({"params": np.zeros(9)}, "params must be a pair"),
        ({"params": (np.zeros(8), 0.0)}, r"coef must have shape \(9,\)"),
        ({"params": (np.zeros(9), np.nan)}, "params contains NaN"),
        ({"state": {"coef": np.zeros(9)}}, "state must be"),
        ({"state": {}, "params": (np.zeros(9), 0.0)}, "state or params, not both"),
    ],
)
def test_solve(change, message):
    problem = dynajax.linear_model(X, Y, "logistic", sample_weight=ONES)
    with pytest.raises(ValueError, match=message):
        dynajax.solve(**{"problem": problem} | change)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (dynajax.dynasaga, "schedule", "linear"),
        (dynajax.dynasaga, "batch_size", 0),
        (dynajax.dynasaga, "batch_size", 2.5),
        (dynajax.saga, "step_size", -0.1),
        (dynajax.saga, "step_size", np.nan),
        (dynajax.saga, "platform", "abacus"),
        (losses.Huber, "delta", 0),
        (losses.Tweedie, "power", 3),
    ],
)
def test_settings(make, name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        make(**{name: value})


def squared_error(w, row):
    return (w @ row[0] - row[1]) ** 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (X, Y[1:])}, "data must hold arrays with the same number"),
        ({"data": (X, 1.0)}, "data must hold arrays with the same number"),
        ({"data": ()}, "data holds no arrays"),
        ({"data": (X[:0], Y[:0])}, "data must have between 1 and"),
        ({"data": (spoilt(X, np.nan), Y)}, "data contains NaN"),
        ({"params": np.full(9, np.inf)}, "params contains NaN or infinity"),
        ({"l2": -1.0}, "l2 must not be negative"),
        ({"l2": {"w": 1.0}}, "l2 must be a number, or a pytree"),
        ({"sample_weight": -ONES}, "sample_weight must not be negative"),
        ({"loss_fn": lambda w, row: w * row[0]}, "loss_fn must return a scalar"),
        ({"loss_fn": lambda w, row: (w.sum(), row)}, "loss_fn must return a scalar"),
    ],
)
def test_finite_sum(change, message):
    with pytest.raises(ValueError, match=message):
        dynajax.finite_sum(**{"loss_fn": squared_error, "params": np.zeros(9), "data": (X, Y)} | change)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "l2 or l1 must be a sequence"),
        ({"l2": 0.1}, "l2 or l1 must be a sequence"),
        ({"l2": [1, 2], "l1": [1, 2, 3]}, "same length"),
        ({"l2": [1, -1]}, "l2 must not be negative"),
        ({"l2": [1], "folds": 1}, "folds must lie between"),
        ({"l2": [1], "folds": Y[1:]}, "folds must have shape"),
        ({"l2": [1], "folds": ONES}, "at least two folds"),
    ],
)
def test_path(settings, message):
    with pytest.raises(ValueError, match=message):
        dynajax.path(dynajax.linear_model(X, Y, "logistic", sample_weight=ONES), **settings)
