"""A proximal gradient step in the preconditioner's metric."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dynajax._engine.metric import Metric
from dynajax._problems.base import Problem

_RELAXATION = 1.6
_RELATIVE_ERROR = 1e-3


class _Iterate(NamedTuple):
    weights: jax.Array
    subgradient: jax.Array
    unsettled: jax.Array
    count: jax.Array


def step(
    problem: Problem,
    metric: Metric,
    weights: jax.Array,
    gradient: jax.Array,
    length: ArrayLike,
    subgradient: jax.Array | None,
    iterations: int,
    stop_early: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """Minimise ``gradient . x + |x - weights|^2 / (2 length) + penalty(x)`` in the metric's norm.

    Where the metric couples columns there is no closed form, and ADMM finds the point, starting from
    the last step's subgradient of the penalty.

    Returns:
        The new weights, whose zeros are exact, and the penalty's subgradient there.
    """
    if subgradient is None:
        return weights - length * metric.solve(gradient), None
    if metric.eigenvalues is None:
        return diagonal_step(problem, weights, gradient, length * metric.scale**2)
    shift = jnp.exp(jnp.log(metric.eigenvalues).mean()) / 2
    reach = length * metric.scale**2 / shift

    def iterate(old: _Iterate) -> _Iterate:
        move = old.weights - weights
        free = length * metric.solve(move / reach - gradient - old.subgradient, shift)
        relaxed = weights + _RELAXATION * free + (1 - _RELAXATION) * move
        new, subgradient = diagonal_step(problem, relaxed, -old.subgradient, reach)
        error = jnp.sum(((new - weights - free) ** 2 + (new - old.weights) ** 2) / reach)
        unsettled = error > _RELATIVE_ERROR**2 * jnp.sum((new - weights) ** 2 / reach)
        return _Iterate(new, subgradient, unsettled, old.count + 1)

    start = _Iterate(weights, subgradient, jnp.asarray(True), jnp.int32(0))
    if stop_early:
        return jax.lax.while_loop(lambda it: it.unsettled & (it.count < iterations), iterate, start)[:2]
    return jax.lax.fori_loop(0, iterations, lambda _, it: iterate(it), start)[:2]


def diagonal_step(
    problem: Problem, weights: jax.Array, gradient: jax.Array, reach: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The step with a length of its own for each column, and the penalty's subgradient after it."""
    target = weights - reach * gradient
    new = problem.prox(target, reach)
    return new, (target - new) / reach


def free_weights(problem: Problem, weights: jax.Array, gradient: jax.Array, reach: jax.Array) -> jax.Array:
    """Which weights `diagonal_step` does not pin to a kink or a bound."""
    target = weights - reach * gradient
    return jax.jvp(lambda point: problem.prox(point, reach), (target,), (jnp.ones_like(target),))[1] != 0
