"""The estimators, against scikit-learn's own checks and its exact solvers."""

import doctest
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import exceptions, linear_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import dynajax
import dynajax.sklearn
from dynajax.sklearn import DynaSAGAClassifier, DynaSAGARegressor

N, TIGHT = 200, 1e-12
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 4)) * [1, 2, 0.5, 1] + [0, 3, 0, -1]
Y = X @ [1, -0.5, 2, 0] + _rng.normal(size=N)
WEIGHTS = _rng.uniform(0, 3, N)
COUNTS = _rng.poisson(np.exp(Y / 3))
LABELS = {2: np.where(Y > 0, "up", "down"), 3: np.array(["low", "mid", "high"])[np.digitize(Y, [-2, 0.5])]}


def assert_same_model(ours, theirs, atol=1e-4):
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=atol, strict=True)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=atol)


@pytest.fixture
def problems(monkeypatch):
    """The X of each problem that a fit builds."""
    seen, build = [], dynajax.linear_model
    monkeypatch.setattr(
        dynajax, "linear_model", lambda X, *args, **kw: seen.append(X) or build(X, *args, **kw)
    )
    return seen


@parametrize_with_checks(
    [DynaSAGAClassifier(), DynaSAGARegressor()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "the default tol is looser than 1e-7"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_docstring_examples():
    result = doctest.testmod(dynajax.sklearn)
    assert result.attempted
    assert not result.failed


def test_only_this_module_needs_scikit_learn():
    code = "import sys; sys.modules['sklearn'] = None; import dynajax; print('ok'); import dynajax.sklearn"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert run.stdout == "ok\n"
    assert "ImportError: dynajax.sklearn needs scikit-learn" in run.stderr


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", "given"])
def test_the_default_classifier_is_logistic_regression(classes, class_weight):
    y = LABELS[classes]
    class_weight = {y[0]: 4} if class_weight == "given" else class_weight
    ours = DynaSAGAClassifier(class_weight=class_weight, tol=TIGHT).fit(X, y, WEIGHTS)
    theirs = linear_model.LogisticRegression(class_weight=class_weight, solver="newton-cg", tol=TIGHT)
    theirs.fit(X, y, WEIGHTS)
    assert_same_model(ours, theirs)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)
    assert np.isfinite(ours.predict_log_proba(1e6 * X)).all()


def test_squared_hinge_is_linear_svc():
    total, y = WEIGHTS.sum(), LABELS[3]
    ours = DynaSAGAClassifier("squared_hinge", l2=1 / (0.1 * total), fit_intercept=False, tol=TIGHT)
    theirs = LinearSVC(C=0.1, fit_intercept=False, dual=False, tol=TIGHT)
    assert_same_model(ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS))
    assert not hasattr(ours, "predict_proba")


@pytest.mark.parametrize(
    ("settings", "theirs", "y"),
    [
        ({}, linear_model.Ridge(), Y),
        ({"l2": 0}, linear_model.LinearRegression(), Y),
        ({"l2": 0, "l1": 0.2}, linear_model.Lasso(0.2, tol=TIGHT), Y),
        ({"l2": 0.1, "l1": 0.3}, linear_model.ElasticNet(0.4, l1_ratio=0.75, tol=TIGHT), Y),
        ({"loss": "poisson", "l2": 0.1}, linear_model.PoissonRegressor(alpha=0.1, tol=TIGHT), COUNTS),
    ],
)
def test_regressors_match(settings, theirs, y):
    ours = DynaSAGARegressor(**settings, tol=TIGHT).fit(X, y, WEIGHTS)
    assert_same_model(ours, theirs.fit(X, y, WEIGHTS))
    np.testing.assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-3, strict=True)


def test_a_penalty_for_each_column():
    l2 = np.array([0, 1, 0.1, 5])
    centred = X - X.mean(0)
    expected = np.linalg.solve(centred.T @ centred / N + np.diag(l2), centred.T @ Y / N)
    np.testing.assert_allclose(DynaSAGARegressor(l2=l2, tol=TIGHT).fit(X, Y).coef_, expected, atol=1e-5)


def test_weights_act_as_repeated_rows():
    repeats = np.arange(N // 2) % 3
    rows = np.repeat(np.arange(N // 2), repeats)
    for model, y in ((DynaSAGAClassifier(tol=TIGHT), LABELS[3]), (DynaSAGARegressor(tol=TIGHT), Y)):
        assert_same_model(clone(model).fit(X[: N // 2], y[: N // 2], repeats), model.fit(X[rows], y[rows]))


def test_a_class_of_no_weight_is_never_predicted():
    model = DynaSAGAClassifier(class_weight={"mid": 0}).fit(X, LABELS[3])
    assert set(model.predict(X)) == {"low", "high"}


def test_a_search_over_a_pipeline_on_a_data_frame(problems):
    frame = pd.DataFrame(X, columns=list("abcd")).astype({"a": "float32", "b": "Float64"})
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), DynaSAGAClassifier())
    search = GridSearchCV(pipeline, {"dynasagaclassifier__l2": [1e3, 1e-2]}, cv=3, error_score="raise")
    best = pickle.loads(
        pickle.dumps(search.fit(frame, pd.Series(LABELS[2], dtype="category")))
    ).best_estimator_
    assert best[-1].l2 == 1e-2
    assert best[-1].feature_names_in_.tolist() == list("abcd")
    assert best.score(frame, LABELS[2]) > 0.8
    assert len({(rows.shape, rows.dtype) for rows in problems}) == 1  # so one program serves every fold


@pytest.mark.parametrize("sparse", [False, True])
def test_large_data_goes_through_untouched(problems, sparse):
    rng = np.random.default_rng(1)
    if sparse:
        large = scipy.sparse.random_array((3000, 400), density=0.01, format="csr", rng=rng)
    else:
        large = rng.standard_normal((40_000, 3), np.float32)
    y = large @ rng.normal(size=large.shape[1]) + rng.normal(size=large.shape[0])
    ours = DynaSAGARegressor().fit(large, y)
    assert problems[0] is large
    assert ours.predict(large).dtype == ours.coef_.dtype == large.dtype
    theirs = linear_model.Ridge(tol=1e-10).fit(large, y)
    np.testing.assert_allclose(ours.predict(large), theirs.predict(large), atol=2e-2)


def test_float64_needs_no_global_setting():
    before, times = jax.config.jax_enable_x64, 1.7e9 + X
    model = DynaSAGARegressor(l2=0).fit(times, 1e9 + X[:, 0])
    np.testing.assert_allclose(model.predict(times) - 1e9, X[:, 0], atol=1e-2)
    assert jax.config.jax_enable_x64 == before


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (DynaSAGAClassifier(), LABELS[2]),
        (DynaSAGAClassifier(), LABELS[3]),
        (DynaSAGAClassifier("squared_hinge", fit_intercept=False), LABELS[3]),
        (DynaSAGARegressor(), Y),
    ],
)
def test_a_warm_start_begins_at_the_last_fit(model, y):
    cold = clone(model).fit(X, y)
    warm = clone(model).fit(X, y).set_params(warm_start=True, tol=0, max_passes=0).fit(X, y)
    assert_same_model(warm, cold, 1e-9)
    warm.set_params(tol=None, max_passes=None)
    assert_same_model(warm.fit(X[:, :2], y), clone(model).fit(X[:, :2], y), 0)


def test_a_missed_tolerance_warns_once_in_both_libraries_terms():
    with pytest.warns(exceptions.ConvergenceWarning, match="raise max_passes") as caught:
        model = DynaSAGAClassifier(max_passes=1).fit(X, LABELS[2])
    assert [(issubclass(w.category, dynajax.ConvergenceWarning), w.filename) for w in caught] == [
        (True, __file__)
    ]
    assert not model.converged_
    assert model.passes_ <= 1


def test_statistical_accuracy_is_that_of_the_rows_given(problems):
    model = DynaSAGARegressor(tol="statistical").fit(X, Y)
    assert problems[0] is X
    assert model.converged_
    assert model.score(X, Y) > linear_model.Ridge().fit(X, Y).score(X, Y) - 0.02


@pytest.mark.parametrize(
    ("model", "weights", "message"),
    [
        (DynaSAGAClassifier("poisson"), None, "loss must be 'logistic' or"),
        (DynaSAGAClassifier(class_weight={0: 0, 1: 0}), None, "weight of zero"),
        (DynaSAGAClassifier(class_weight="even"), None, "class_weight"),
        (DynaSAGARegressor("logistic"), None, "use DynaSAGAClassifier"),
        (DynaSAGARegressor("absolute"), None, "loss must be one of"),
        (DynaSAGARegressor("gamma"), None, "y must be positive"),
        (DynaSAGARegressor(l2=-1), None, "l2 must not be negative"),
        (DynaSAGARegressor(l2="big"), None, "l2 must hold real numbers"),
        (DynaSAGARegressor(l1=np.ones(32)), None, r"l1 must .* shape \(4,\)"),
        (DynaSAGARegressor(), WEIGHTS - 1, "Negative values .*sample_weight"),
        (DynaSAGARegressor(), WEIGHTS[1:], r"sample_weight must have shape \(200,\)"),
    ],
)
def test_bad_settings_are_named(model, weights, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, (Y > 0).astype(int), weights)
