"""How far the weights are from the optimum, and how near the data can tell."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dynajax import _random
from dynajax._engine import proximal, survey, tiles
from dynajax._engine.plan import Plan
from dynajax._engine.state import State
from dynajax._problems.base import Problem

_RIDGE = 100  # in roundings of one row's curvature: what rounding puts into flat directions is no gap
_MAX_ITERATIONS = 200
_HOPELESS = 10  # a gap this many times the target need not be known better
_NOISE_DIMENSIONS = 256  # random directions in all, enough to average over


class _Solve(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    remaining: jax.Array
    decrement: jax.Array
    count: jax.Array


def estimate(problem: Problem, state: State, gradient: jax.Array) -> jax.Array:
    """The gap if the metric were the Hessian."""
    residual, free, slack = _residual(problem, state, gradient)
    return jnp.vdot(residual, free * state.metric.solve(residual)) / 2 + slack


def certify(
    problem: Problem, plan: Plan, state: State, gradient: jax.Array, target: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gap by Newton's decrement, from the true gradient and a sample's true Hessian.

    The metric only speeds up the conjugate gradients here, so a poor one cannot hide a gap. Nor can a
    huge row whose curvature would vanish along the step: if there is one, the solve runs again
    without it.

    Returns:
        The gap, and Newton's step.
    """
    weights, seed = state.weights, state.review_seed
    sample, _ = survey.draw(state.survey, problem, plan.check_rows, seed)
    residual, free, slack = _residual(problem, state, gradient)
    ridge = problem.l2 + _RIDGE * jnp.finfo(weights.dtype).eps * state.metric.per_row / problem.num_rows
    # What is left in the metric's norm says little about directions where the metric is far too stiff.
    tolerance = target * (1e-4 if plan.exact_metric else 2e-2)

    def precondition(vector: jax.Array) -> jax.Array:
        return free * state.metric.solve(vector)

    def attempt(carry: tuple) -> tuple:
        count, factor, *_ = carry
        rows = sample.reweighted(factor)

        def iterate(old: _Solve) -> _Solve:
            image = tiles.total(rows, plan.tile, lambda tile: tile.hessian(weights)(old.direction))
            image = free * (image + ridge * old.direction)
            length = old.remaining / jnp.abs(jnp.vdot(old.direction, image))
            residual = old.residual - length * image
            steepest = precondition(residual)
            remaining = jnp.vdot(residual, steepest)
            return _Solve(
                old.solution - length * old.direction,
                residual,
                steepest + remaining / old.remaining * old.direction,
                remaining,
                old.decrement + length * old.remaining,
                old.count + 1,
            )

        def unfinished(it: _Solve) -> jax.Array:
            unsure = (it.remaining > tolerance) & (it.decrement / 2 <= _HOPELESS * target)
            return (it.remaining > 0) & (unsure | (it.count == 0)) & (it.count < _MAX_ITERATIONS)

        steepest, zero = precondition(residual), jnp.zeros((), weights.dtype)
        start = _Solve(
            jnp.zeros_like(weights), residual, steepest, jnp.vdot(residual, steepest), zero, jnp.int32(0)
        )
        end = jax.lax.while_loop(unfinished, iterate, start)
        doubt = jnp.where(end.count < _MAX_ITERATIONS, 1, _HOPELESS)
        gap = (end.decrement + doubt * jnp.abs(end.remaining)) / 2 + slack
        number = tiles.count(sample, plan.tile)
        factor = tiles.fill(
            sample, plan.tile, lambda tile: tile.steady(weights, end.solution), factor, 0, number
        )
        return count + 1, factor, gap, end.solution

    def again(carry: tuple) -> jax.Array:
        count, factor, gap, _ = carry
        return (count == 0) | ((count == 1) & (gap <= target) & (problem.pooled(1 - factor.min()) > 0))

    start = (
        0,
        jnp.ones(sample.num_rows, weights.dtype),
        jnp.zeros((), weights.dtype),
        jnp.zeros_like(weights),
    )
    return jax.lax.while_loop(again, attempt, start)[2:]


def rounding_gap(problem: Problem, state: State) -> jax.Array:
    """What handing the parameters over in the user's units adds to the gap."""
    return jnp.mean((problem.rounding(state.weights) / state.metric.scale).sum(0) ** 2) / 2


def noise(
    problem: Problem, state: State, sample: Problem, stands_for: jax.Array, seed: jax.Array
) -> jax.Array:
    """The gap that an exact fit to a random half of the rows would leave.

    That fit's gradient on all rows is the mean of the rows' gradients with random signs.
    """
    draws = min(8, -(-_NOISE_DIMENSIONS // state.weights.size))
    signs = _random.signs(seed + problem.shard.astype(seed.dtype), (draws, sample.num_rows), stands_for.dtype)
    factors = jnp.where(stands_for > 0, signs * jax.lax.rsqrt(stands_for), 0)
    gradients = jax.vmap(lambda factor: sample.reweighted(factor).gradient(state.weights))(factors)
    free = 1 if state.subgradient is None else _residual(problem, state, -state.subgradient)[1]
    return (
        jax.vmap(lambda gradient: jnp.vdot(free * gradient, state.metric.solve(free * gradient)))(
            gradients
        ).mean()
        / 2
    )


def _residual(problem: Problem, state: State, gradient: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradient over the weights that are free to move, which those are, and the others' gap."""
    if problem.smooth:
        return gradient, jnp.ones((), gradient.dtype), jnp.zeros((), gradient.dtype)
    weights, reach = state.weights, state.metric.scale**2
    moved, subgradient = proximal.diagonal_step(problem, weights, gradient, reach)
    free = proximal.free_weights(problem, weights, gradient, reach).astype(weights.dtype)
    pinned = weights + (1 - free) * (moved - weights)
    slack = jnp.vdot(gradient, weights - pinned) + jnp.sum(
        problem.nonsmooth(weights) - problem.nonsmooth(pinned)
    )
    return free * (gradient + subgradient), free, jnp.abs(slack)
