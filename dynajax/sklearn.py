"""scikit-learn estimators over `linear_model` and `solve`."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
import scipy.sparse
import scipy.special

import dynajax
from dynajax import losses

try:
    from sklearn import exceptions
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
    from sklearn.utils import Tags, check_array, check_random_state, compute_class_weight
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("dynajax.sklearn needs scikit-learn 1.6 or later") from error

__all__ = ["ConvergenceWarning", "DynaSAGAClassifier", "DynaSAGARegressor"]

# Each new shape costs a compilation, which takes far longer than a fit of this many numbers.
_SMALL = 2**20
_LEAST_ROWS = 256
_COLUMN_STEP = 32

_ADVICE = {
    dynajax.Status.OUT_OF_BUDGET: "the budget ran out; raise max_passes",
    dynajax.Status.DIVERGED: "the objective overflowed",
    dynajax.Status.PRECISION_LIMIT: "rounding stops further progress; raise tol, or widen a float32 X",
}


class ConvergenceWarning(dynajax.ConvergenceWarning, exceptions.ConvergenceWarning):
    """A fit ended before it reached its tolerance. A filter on either library's warning catches it."""


class _Estimator(BaseEstimator):
    """What the two estimators share."""

    l2: Any
    l1: Any
    fit_intercept: bool
    tol: float | Literal["statistical"] | None
    max_passes: float | None
    warm_start: bool
    random_state: Any
    verbose: int
    coef_: np.ndarray
    intercept_: np.ndarray

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, np.ndarray, np.ndarray | None]:
        # linear_model checks the values of X while it copies them.
        X, y = validate_data(self, X, y, accept_sparse="csr", ensure_all_finite=False)
        if sample_weight is None:
            return X, y, None
        if np.isscalar(sample_weight):
            sample_weight = np.full(len(y), sample_weight)
        weights = check_array(
            sample_weight, ensure_2d=False, dtype=float, ensure_non_negative=True, input_name="sample_weight"
        )
        if weights.shape != y.shape:
            raise ValueError(
                f"sample_weight must have shape {y.shape} to match the rows, got {weights.shape}"
            )
        return X, y, weights

    def _solve(
        self, X: Any, targets: Sequence[np.ndarray], loss: Any, weights: np.ndarray | None, outputs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit a model to each of the targets. Returns ``(outputs, columns)`` and ``(outputs,)`` in all."""
        (num_rows, num_columns), dtype = X.shape, _result_dtype(X.dtype)
        total = num_rows if weights is None else weights.sum()
        if not total:
            raise ValueError("every row has a weight of zero")
        automatic = isinstance(self.l2, str) and self.l2 == "auto"
        strengths = {"l2": 1 / total if automatic else self.l2, "l1": self.l1}
        # Statistical accuracy depends on the number of rows.
        if not isinstance(self.tol, str):
            X, targets, weights = _padded(X, targets, weights)
        extra = X.shape[1] - num_columns
        settings = {name: _per_column(name, value, num_columns, extra) for name, value in strengths.items()}
        settings.update(sample_weight=weights, intercept=self.fit_intercept)
        starts = self._starts(len(targets), outputs, num_columns, extra)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        goal: dict[str, Any] = {} if self.tol is None else {"tol": self.tol}

        fits = []
        with _precision(X.dtype), warnings.catch_warnings():
            warnings.simplefilter("ignore", dynajax.ConvergenceWarning)
            for y, start in zip(targets, starts, strict=True):
                result = dynajax.solve(
                    dynajax.linear_model(X, y, loss, **settings),
                    key=jax.random.key(seed),
                    max_passes=self.max_passes,
                    params=start,
                    progress=bool(self.verbose),
                    **goal,
                )
                fits.append(jax.device_get((*result.params, result.passes, result.gap, result.status)))
        coefs, intercepts, passes, gaps, statuses = zip(*fits, strict=True)
        self._report(float(max(passes)), float(max(gaps)), [dynajax.Status(int(code)) for code in statuses])
        return np.column_stack(coefs)[:num_columns].T.astype(dtype, "C"), np.hstack(intercepts).astype(dtype)

    def _starts(self, count: int, outputs: int, num_columns: int, extra: int) -> list[dynajax.Params | None]:
        """The last fit's parameters for each of ``count`` models, if they are wanted and have the shape."""
        coef = np.atleast_2d(getattr(self, "coef_", ()))
        if not self.warm_start or coef.shape != (outputs, num_columns):
            return [None] * count
        coef, intercept = np.pad(coef, ((0, 0), (0, extra))), np.atleast_1d(self.intercept_)
        pairs: Any = zip(coef, intercept, strict=True) if count == outputs else [(coef.T, intercept)]
        return [dynajax.Params(*pair) for pair in pairs]

    def _report(self, passes: float, gap: float, statuses: list[dynajax.Status]) -> None:
        missed = [status for status in statuses if status != dynajax.Status.CONVERGED]
        self.passes_, self.gap_, self.converged_ = passes, gap, not missed
        if missed and (self.tol != 0 or dynajax.Status.DIVERGED in missed):
            message = f"not converged after {passes:.4g} passes, with a gap of about {gap:.1e}"
            hint = " Classes that can be separated need a penalty." if is_classifier(self) else ""
            warnings.warn(f"{message}: {_ADVICE[missed[0]]}.{hint}", ConvergenceWarning, stacklevel=4)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, accept_sparse=("csr", "csc", "coo"), reset=False)
        return X @ self.coef_.T + self.intercept_


class DynaSAGAClassifier(ClassifierMixin, _Estimator):
    r"""A linear classifier. With its defaults it fits the model of ``LogisticRegression()``.

    It minimises :math:`\sum_i s_i \ell_i / \sum_i s_i + \frac{l_2}{2} |w|^2 + l_1 |w|_1`, where
    :math:`s_i` is a row's sample weight times its class weight. Columns need no scaling for the solver.

    Args:
        loss: ``"logistic"``, which is multinomial for more than two classes, or ``"squared_hinge"``,
            which fits each class against the rest.
        l2: The ridge strength, or one per column. ``"auto"`` is :math:`1 / \sum_i s_i`.
        l1: The lasso strength, or one per column.
        fit_intercept: Whether to fit an intercept, which is never penalised.
        class_weight: A dictionary from labels to weights, or ``"balanced"``.
        tol: As in `dynajax.solve`, whose default ``None`` stands for.
        max_passes: Likewise.
        warm_start: Whether to start from the last fit, if it has the same shape.
        random_state: Seeds the order of the batches.
        verbose: Whether to show a progress bar.

    Attributes:
        classes_: The labels, sorted.
        coef_: ``(classes, columns)``, or ``(1, columns)`` for two classes.
        intercept_: One number for each row of ``coef_``.
        converged_: Whether the fit reached its tolerance.
        gap_: The estimate of the objective less its minimum.
        passes_: The gradient evaluations per row.

    Example:
        >>> from dynajax.sklearn import DynaSAGAClassifier
        >>> model = DynaSAGAClassifier().fit([[0], [1], [2], [3]], ["low", "low", "high", "high"])
        >>> model.predict([[0.5], [2.5]]).tolist()
        ['low', 'high']
    """

    def __init__(
        self,
        loss: Literal["logistic", "squared_hinge"] = "logistic",
        *,
        l2: Any = "auto",
        l1: Any = 0.0,
        fit_intercept: bool = True,
        class_weight: dict | Literal["balanced"] | None = None,
        tol: float | Literal["statistical"] | None = None,
        max_passes: float | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.loss = loss
        self.l2 = l2
        self.l1 = l1
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_passes = max_passes
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of an array, a DataFrame or a sparse matrix, and their labels."""
        if self.loss not in ("logistic", "squared_hinge"):
            raise ValueError(f"loss must be 'logistic' or 'squared_hinge', got {self.loss!r}")
        X, y, weights = self._validate(X, y, sample_weight)
        check_classification_targets(y)
        classes = np.unique(y)
        if len(classes) < 2:
            raise ValueError("y has only one class, and a classifier needs two or more")
        codes = (y == classes[1]).view(np.int8) if len(classes) == 2 else np.searchsorted(classes, y)
        if self.class_weight is not None:
            weights = self._class_weights(classes, codes, weights)[codes] * (
                1 if weights is None else weights
            )

        if len(classes) == 2:
            fit = self._solve(X, [codes], self.loss, weights, 1)
        elif self.loss == "logistic":
            fit = self._solve(X, [codes], "softmax", weights, len(classes))
        else:
            fit = self._solve(X, [codes == k for k in range(len(classes))], self.loss, weights, len(classes))
        self.classes_, (self.coef_, self.intercept_) = classes, fit
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Each row's score for each class; with two classes, for the second alone."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Each row's label."""
        choice = self._logits(X).argmax(1)
        return self.classes_[choice]

    @available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probability of each of ``classes_``."""
        return scipy.special.softmax(self._logits(X), 1)

    @available_if(lambda self: self.loss == "logistic")
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, finite even where that rounds to zero."""
        return scipy.special.log_softmax(self._logits(X), 1)

    def _logits(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores

    def _class_weights(
        self, classes: np.ndarray, codes: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        if self.class_weight != "balanced":
            return compute_class_weight(self.class_weight, classes=classes, y=classes)
        totals = np.bincount(codes, weights)
        return totals.mean() / np.where(totals > 0, totals, np.inf)


class DynaSAGARegressor(RegressorMixin, _Estimator):
    r"""A linear or log-linear regression. With its defaults it fits the model of ``Ridge()``.

    It minimises :math:`\sum_i s_i \ell_i / \sum_i s_i + \frac{l_2}{2} |w|^2 + l_1 |w|_1`, where
    :math:`s_i` is a row's sample weight. Columns need no scaling for the solver.

    Args:
        loss: ``"squared"`` (half the square), ``"huber"``, ``"poisson"``, ``"gamma"``, ``"tweedie"``,
            an instance such as ``dynajax.losses.Huber(delta=5)``, or a smooth convex JAX function of
            one prediction and one target.
        l2: The ridge strength, or one per column. ``"auto"`` is :math:`1 / \sum_i s_i`.
        l1: The lasso strength, or one per column.
        fit_intercept: Whether to fit an intercept, which is never penalised.
        tol: As in `dynajax.solve`, whose default ``None`` stands for.
        max_passes: Likewise.
        warm_start: Whether to start from the last fit, if it has the same shape.
        random_state: Seeds the order of the batches.
        verbose: Whether to show a progress bar.

    Attributes:
        coef_: ``(columns,)``.
        intercept_: A number.
        converged_: Whether the fit reached its tolerance.
        gap_: The estimate of the objective less its minimum.
        passes_: The gradient evaluations per row.

    Example:
        >>> from dynajax.sklearn import DynaSAGARegressor
        >>> model = DynaSAGARegressor(l2=0).fit([[0], [1], [2]], [1, 3, 5])
        >>> model.predict([[3]]).round(2).tolist()
        [7.0]
    """

    def __init__(
        self,
        loss: str | losses.Loss | Callable[[jax.Array, jax.Array], jax.Array] = "squared",
        *,
        l2: Any = "auto",
        l1: Any = 0.0,
        fit_intercept: bool = True,
        tol: float | Literal["statistical"] | None = None,
        max_passes: float | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.loss = loss
        self.l2 = l2
        self.l1 = l1
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_passes = max_passes
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of an array, a DataFrame or a sparse matrix, and one target for each."""
        loss = losses.resolve(self.loss)
        if loss.labels is not None:
            raise ValueError(f"loss={self.loss!r} is for labels; use DynaSAGAClassifier")
        X, y, weights = self._validate(X, y, sample_weight)
        (self.coef_,), (self.intercept_,) = self._solve(X, [y], loss, weights, 1)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's prediction, in the units of y."""
        scores = self._scores(X)
        with _precision(scores.dtype):
            return np.array(losses.resolve(self.loss).response(scores))  # type: ignore[arg-type]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        with contextlib.suppress(ValueError):  # a bad loss is for fit to report
            tags.target_tags.positive_only = isinstance(losses.resolve(self.loss), losses.Tweedie)
        return tags


def _result_dtype(dtype: np.dtype) -> type:
    """The dtype in which `linear_model` works on such data when it may use float64."""
    return np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 1) else np.float64


def _precision(dtype: np.dtype) -> contextlib.AbstractContextManager:
    """Allow float64, in this thread alone, if the data asks for it."""
    if _result_dtype(dtype) is np.float32:
        return contextlib.nullcontext()
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def _padded(
    X: Any, targets: Sequence[np.ndarray], weights: np.ndarray | None
) -> tuple[Any, Sequence[np.ndarray], np.ndarray | None]:
    """Small data in one of a few dense float64 shapes, so that folds and subsets share a compiled program."""
    num_rows, num_columns = X.shape
    height, extra = max(_LEAST_ROWS, 1 << (num_rows - 1).bit_length()), -num_columns % _COLUMN_STEP
    if height * (num_columns + extra) > _SMALL:
        return X, targets, weights
    # Weightless copies of real rows are valid for any loss, and leave the columns' scales as they are.
    rows = np.arange(height) % num_rows
    X = np.asarray(X.toarray() if scipy.sparse.issparse(X) else X, float)
    weights = np.pad(np.ones(num_rows) if weights is None else weights, (0, height - num_rows))
    return np.pad(X[rows], ((0, 0), (0, extra))), [y[rows] for y in targets], weights


def _per_column(name: str, value: Any, num_columns: int, extra: int) -> Any:
    """A penalty's strength, extended over the padding."""
    if np.shape(value) not in ((), (num_columns,)):
        raise ValueError(f"{name} must be one number or have shape ({num_columns},), got {np.shape(value)}")
    return np.pad(value, (0, extra), "maximum") if np.ndim(value) else value
