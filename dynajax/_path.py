"""`path`: fits at many penalties, each starting from the last, with cross-validation."""

import dataclasses
import functools
import numbers
import warnings
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dynajax import _run, _solve, penalties
from dynajax._engine import resume, tiles
from dynajax._engine.solver import DEFAULT_TOL, Solver
from dynajax._engine.state import State, Status
from dynajax._problems import inputs
from dynajax._problems.base import source_of
from dynajax._problems.linear import LinearModel, Params


class Path(NamedTuple):
    """What `path` found, in the order that the penalties were given, along axis 0.

    Attributes:
        params: The fits to all rows.
        held_out_loss: ``(penalties, folds)``: each fold's mean loss under the fit to the others.
        converged: Whether the fit to all rows and those to each fold converged.
        passes: The work of those fits together.
    """

    params: Params
    held_out_loss: np.ndarray
    converged: np.ndarray
    passes: np.ndarray


def path(
    problem: LinearModel,
    solver: Solver | None = None,
    *,
    l2: Any = None,
    l1: Any = None,
    folds: Any = None,
    key: jax.Array | None = None,
    tol: float | Literal["statistical"] = DEFAULT_TOL,
    max_passes: float | None = None,
) -> Path:
    """Fit a linear model at several penalties, from the strongest to the weakest.

    One compiled program does every fit, on the problem's one copy of the data. Call it outside `jax.jit`.

    Args:
        problem: From `linear_model`. A penalty that is not given here stays as it is there.
        solver: As for `solve`, like ``key``, ``tol`` and ``max_passes``, which is for each fit.
        l2: ``(penalties,)`` or ``(penalties, d)`` ridge strengths.
        l1: Likewise for the lasso, or for the problem's `NonNegative` or `GroupLasso` if it has one.
        folds: A number of random folds, or each row's fold.

    Warns:
        ConvergenceWarning: If a fit misses a tolerance other than zero.

    Example:
        >>> import dynajax
        >>> problem = dynajax.linear_model([[-1.0], [1.0]], [-2.0, 2.0], loss="squared")
        >>> dynajax.path(problem, l2=[1.0, 3.0]).params.coef.round(2).tolist()
        [[1.0], [0.5]]
    """
    if not isinstance(problem, LinearModel):
        raise ValueError(f"problem must come from linear_model, got {type(problem).__name__}")
    if any(map(inputs.traced, jax.tree.leaves(problem))):
        raise ValueError("path cannot be traced; inside jit, map solve over the penalties")
    problem, solver, key, goal = _solve.settings(problem, solver, key, tol, max_passes)
    ridges, lassos = _strengths(problem, l2, l1)
    count, fold_of = _folds(problem, folds)
    order = sorted(
        range(len(ridges)), key=lambda i: [-np.sum(s[i]) for s in (lassos, ridges) if s[i] is not None]
    )

    fits: list[Any] = [None] * len(order)
    losses, passes, status = (np.zeros((len(order), count + 1)) for _ in range(3))
    for fold in range(count + 1):  # the last holds no row out
        training, held_out = (problem, None) if fold_of is None else _split(problem, fold_of, fold)
        last = state = None
        for index in order:
            current = _penalised(training, ridges[index], lassos[index])
            state = solver.init(current, key) if state is None else _repenalise(solver, last, current, state)
            state, last = _run.eagerly(solver, current, state, goal)[0], current
            passes[index, fold] = np.array(state.work) / solver.plan(current).num_batches
            status[index, fold], fits[index] = np.array(state.status), jax.tree.map(np.array, state.params)
            if fold < count:
                losses[index, fold] = _mean_loss(
                    solver, dataclasses.replace(training, row_weights=held_out), state.weights
                )
    converged = (status == Status.CONVERGED).all(1)
    if goal.wanted and not converged.all():
        worst = Status(int(status.max()))
        message = f"not converged at penalties {np.flatnonzero(~converged).tolist()}: {worst.advice}."
        warnings.warn(message, _solve.ConvergenceWarning, stacklevel=2)
    return Path(
        jax.tree.map(lambda *leaves: np.stack(leaves), *fits), losses[:, :count], converged, passes.sum(1)
    )


def _strengths(problem: LinearModel, l2: Any, l1: Any) -> tuple[list, list]:
    """For each fit, each column's ridge and lasso strength, or ``None`` to keep the problem's."""
    given = {
        name: inputs.numbers(name, value) for name, value in (("l2", l2), ("l1", l1)) if value is not None
    }
    lengths = {len(values) for values in given.values() if values.ndim}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError("l2 or l1 must be a sequence of strengths, and if both are, of the same length")
    if l1 is not None and not (problem.smooth or hasattr(problem.penalty, "strength")):
        raise ValueError("l1 needs a problem whose penalty has a strength")
    length = lengths.pop()

    def each(name: str) -> list:
        if name not in given:
            return [None] * length
        values = np.broadcast_to(given[name], (length, *given[name].shape[1:]))
        rows = [inputs.strength(name, v, problem.width, problem.unit.dtype, inputs.Checks()) for v in values]
        if values.ndim > 1 and problem.ties is not None and not all(map(problem.ties.allows, rows)):
            raise ValueError(
                f"{name} differs between equal columns of X, which the problem has merged; "
                "give linear_model an l2 for each column to keep them apart"
            )
        return rows

    return each("l2"), each("l1")


def _folds(problem: LinearModel, folds: Any) -> tuple[int, np.ndarray | None]:
    """The number of folds, and the fold at each of the problem's positions."""
    if folds is None:
        return 0, None
    if isinstance(folds, numbers.Integral):
        if not 2 <= int(folds) <= problem.num_rows:
            raise ValueError(f"folds must lie between 2 and the number of rows, got {folds}")
        return int(folds), np.arange(problem.num_rows, dtype=np.int32) % int(folds)  # the rows are shuffled
    labels = inputs.shaped("folds", np.asarray(folds), (problem.num_rows,))
    names, numbered = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise ValueError("folds must name at least two folds")
    by_device = numbered.astype(np.int32).reshape(problem.num_shards, -1)
    size = by_device.shape[1]
    return len(names), by_device[:, source_of(jnp.arange(size), size)].ravel()


def _split(problem: LinearModel, fold_of: np.ndarray, fold: int) -> tuple[LinearModel, jax.Array]:
    """The problem without a fold, and the row weights of that fold alone."""
    row_weights = (
        np.ones(len(fold_of), problem.unit.dtype) if problem.row_weights is None else problem.row_weights
    )
    with np.errstate(invalid="ignore"):
        kept, held_out = (
            part / part.mean() for part in (row_weights * (fold_of != fold), row_weights * (fold_of == fold))
        )
    if not np.isfinite(kept.max()):
        raise ValueError("one of the folds holds all of the sample_weight")
    kept, held_out = jax.device_put((kept, held_out), problem.targets.sharding)
    return dataclasses.replace(problem, row_weights=kept), held_out


def _penalised(problem: LinearModel, l2: np.ndarray | None, l1: np.ndarray | None) -> LinearModel:
    if l1 is not None:
        penalty: Any = problem.penalty or penalties.L1(l1)
        replace: Any = getattr(type(penalty), "_replace", dataclasses.replace)
        strength = jnp.asarray(l1) if problem.ties is None else problem.ties.lasso(jnp.asarray(l1))
        problem = dataclasses.replace(problem, penalty=replace(penalty, strength=strength))
    return problem if l2 is None else problem.with_l2(l2)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _repenalise(solver: Solver, old: LinearModel, new: LinearModel, state: State) -> State:
    return resume.repenalise(old, new, solver.plan(new), state)


@functools.partial(jax.jit, static_argnums=0)
def _mean_loss(solver: Solver, problem: LinearModel, weights: jax.Array) -> jax.Array:
    def mean(rows: LinearModel, weights: jax.Array) -> jax.Array:
        tile = solver.plan(rows).tile
        return tiles.total(rows, tile, lambda part: part.total(part.losses(weights))) / rows.num_rows

    with jax.default_matmul_precision("highest"):
        return problem.on_devices(mean, weights)
