"""A proximal gradient step in the preconditioner's metric."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dynajax._engine.metric import Metric
from dynajax._problems.base import Problem

_RELAXATION = 1.6
_RELATIVE_ERROR = 1e-3
_MOST_ITERATIONS = 200
_MOST_FACTORISATIONS = 60
_SHIFT_FACTOR = 4
_MOST_SHIFT = 16


class Point(NamedTuple):
    """Weights, whose zeros are exact, and the non-smooth penalty's subgradient there if there is one."""

    weights: jax.Array
    subgradient: jax.Array | None


class _Iterate(NamedTuple):
    weights: jax.Array
    subgradient: jax.Array
    shift: jax.Array
    unsettled: jax.Array
    turns: jax.Array


def step(
    problem: Problem,
    metric: Metric,
    start: Point,
    gradient: jax.Array,
    length: ArrayLike,
    iterations: int | None = None,
) -> Point:
    """Minimise ``gradient . x + |x - weights|^2 / (2 length) + penalty(x)`` in the metric's norm.

    Where the metric couples columns there is no closed form, and ADMM finds the point, starting from
    the last step's subgradient. Unless ``iterations`` is given, it runs until it settles.
    """
    weights, values = start.weights, metric.eigenvalues
    if start.subgradient is None:
        return Point(weights - length * metric.solve(gradient), None)
    if values is None or metric.basis is None:
        return Point(*diagonal_step(problem, weights, gradient, metric.scale**2 * length))

    def iterate(old: _Iterate) -> _Iterate:
        move, reach = old.weights - weights, length * metric.scale**2 / old.shift
        free = length * metric.solve(move / reach - gradient - old.subgradient, old.shift)
        relaxed = weights + _RELAXATION * free + (1 - _RELAXATION) * move
        new, subgradient = diagonal_step(problem, relaxed, -old.subgradient, reach)
        moves = jnp.stack([new - weights - free, new - old.weights, new - weights])
        disagreement, change, size = jnp.sum((moves**2 / reach).reshape(len(moves), -1), 1)
        # Any shift costs the same in the eigenbasis, and the best one keeps the two errors alike.
        factor = jnp.fmin(jnp.fmax((disagreement / change) ** 0.25, 0.5), 2)
        shift = jnp.clip(old.shift * factor, values.min(), values.max())
        unsettled = disagreement + change > _RELATIVE_ERROR**2 * size
        return _Iterate(new, subgradient, shift, unsettled, old.turns + 1)

    first = _Iterate(
        weights, start.subgradient, jnp.exp(jnp.log(values).mean()) / 2, jnp.asarray(True), jnp.int32(0)
    )
    if iterations is not None:
        return Point(*jax.lax.fori_loop(0, iterations, lambda _, it: iterate(it), first)[:2])
    most = _MOST_ITERATIONS * len(values) // len(metric.basis) + 8  # a low rank has less to settle
    last = jax.lax.while_loop(lambda it: it.unsettled & (it.turns < most), iterate, first)
    if metric.whole:
        last = _settle(problem, metric, weights, gradient, length, last)
    return Point(*last[:2])


def _settle(
    problem: Problem,
    metric: Metric,
    weights: jax.Array,
    gradient: jax.Array,
    length: ArrayLike,
    last: _Iterate,
) -> _Iterate:
    """ADMM with a shift for each weight, which rises where it is pinned and falls where it is free.

    Each iteration costs a factorisation, but it tends to an active-set method, whatever the condition.
    """
    assert metric.basis is not None
    assert metric.eigenvalues is not None
    matrix, scale = (metric.basis * metric.eigenvalues) @ metric.basis.T, metric.scale

    def iterate(old: _Iterate) -> _Iterate:
        reach = length * scale**2 / old.shift
        pull = scale * ((old.weights - weights) / reach - gradient - old.subgradient)
        factor = jax.scipy.linalg.cho_factor(matrix + jnp.diag(old.shift.ravel()))
        free = weights + length * scale * jax.scipy.linalg.cho_solve(factor, pull.ravel()).reshape(
            weights.shape
        )
        target = free + reach * old.subgradient
        new, follows = jax.jvp(lambda point: problem.prox(point, reach), (target,), (jnp.ones_like(target),))
        follows, limit = jnp.clip(follows, 0, 1), 1 + _SHIFT_FACTOR / (1 + old.turns.astype(new.dtype) / 8)
        shift = old.shift * jnp.clip(jnp.sqrt((1 - follows) / follows), 1 / limit, limit)
        errors = jnp.sum(((new - free) / scale) ** 2 + ((new - old.weights) / scale) ** 2)
        unsettled = errors > _RELATIVE_ERROR**2 * jnp.sum(((new - weights) / scale) ** 2)
        shift = jnp.clip(shift, jnp.finfo(new.dtype).eps ** 0.5 * 1e-2, _MOST_SHIFT)
        return _Iterate(new, (target - new) / reach, shift, unsettled, old.turns + 1)

    first = last._replace(shift=jnp.full_like(weights, last.shift), turns=jnp.int32(0))
    return jax.lax.while_loop(lambda it: it.unsettled & (it.turns < _MOST_FACTORISATIONS), iterate, first)


def newton(problem: Problem, metric: Metric, start: Point, gradient: jax.Array) -> tuple[Point, jax.Array]:
    """A whole `step`, and the gap that it would close if the metric were the Hessian."""
    if start.subgradient is None:
        move = metric.solve(gradient)
        return Point(start.weights - move, None), jnp.vdot(gradient, move) / 2
    end = step(problem, metric, start, gradient, 1.0)
    assert end.subgradient is not None
    curved = jnp.vdot(gradient + end.subgradient, end.weights - start.weights) / 2
    return end, jnp.abs(slope(problem, start.weights, end.weights, gradient) - curved)


def slope(problem: Problem, start: jax.Array, end: jax.Array, gradient: jax.Array) -> jax.Array:
    """The objective's change from one point to another if its smooth part were linear."""
    # Term by term, to keep the digits.
    return jnp.vdot(gradient, end - start) + jnp.sum(problem.nonsmooth(end) - problem.nonsmooth(start))


def diagonal_step(
    problem: Problem, weights: jax.Array, gradient: jax.Array, reach: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The step with a length of its own for each column, and the penalty's subgradient after it."""
    target = weights - reach * gradient
    new = problem.prox(target, reach)
    return new, (target - new) / reach


def free_weights(problem: Problem, weights: jax.Array, gradient: jax.Array, reach: jax.Array) -> jax.Array:
    """One for each weight that `diagonal_step` does not pin to a kink or a bound, else zero."""
    target = weights - reach * gradient
    change = jax.jvp(lambda point: problem.prox(point, reach), (target,), (jnp.ones_like(target),))[1]
    return (change != 0).astype(weights.dtype)
