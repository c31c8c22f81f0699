"""Derivatives of the optimum with respect to the problem, by the implicit function theorem."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dynajax._engine import certificate, tiles
from dynajax._engine.metric import Metric
from dynajax._engine.plan import Plan
from dynajax._problems.base import Problem

_MAX_ITERATIONS = 500


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def optimum(plan: Plan, problem: Problem, weights: jax.Array, metric: Metric) -> jax.Array:
    """The weights, which move with the problem so as to keep its gradient at zero."""
    return weights


@optimum.defjvp
def _optimum_jvp(plan: Plan, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    problem, _, metric = primals
    if not problem.smooth:
        raise ValueError("solve can be differentiated only for a smooth objective, with no l1 or penalty")
    weights = optimum(plan, *primals)  # so that higher derivatives are right too

    def gradient(rows: Problem, weights: jax.Array) -> jax.Array:
        return rows.gradient(weights) / rows.num_rows + rows.l2 * weights

    def hessian(rows: Problem, weights: jax.Array, ridge: jax.Array, vector: jax.Array) -> jax.Array:
        return tiles.hessian(rows, plan.tile, weights)(vector) / rows.num_rows + ridge * vector

    def solve(times: Callable[[jax.Array], jax.Array], vector: jax.Array) -> jax.Array:
        tol = jnp.finfo(weights.dtype).eps ** 0.75
        return jax.scipy.sparse.linalg.cg(times, vector, M=metric.solve, tol=tol, maxiter=_MAX_ITERATIONS)[0]

    with jax.default_matmul_precision("highest"):
        _, push = jax.jvp(lambda problem: problem.on_devices(gradient, weights), (problem,), tangents[:1])
        times = functools.partial(problem.on_devices, hessian, weights, certificate.ridge(problem, metric))
        return weights, jax.lax.custom_linear_solve(times, -push, solve, symmetric=True)
