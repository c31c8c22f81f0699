"""Carry on from an earlier state, or from parameters alone."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dynajax import _loops, _random
from dynajax._engine import polish
from dynajax._engine.plan import Plan
from dynajax._engine.state import VERSION, Goal, Origin, State, Status, named_arrays
from dynajax._problems import inputs
from dynajax._problems.base import Problem, Rows, position_of

_PROBED_ROWS = 64
_SAME_ROWS = 1e-3  # what centring and another dtype may change a signature by

FOREIGN = (
    "state belongs to other data: the problem must hold the same rows in the same order, then any new ones"
)


def origin(problem: Problem, initial_value: jax.Array) -> Origin:
    """What a later call needs to recognise the problem."""
    ones = jnp.ones_like(problem.initial)
    units = sum(leaf.sum(dtype=ones.dtype) for leaf in jax.tree.leaves(problem.params(ones)))
    num_rows = jnp.int32(problem.num_rows)
    objective = jnp.stack([initial_value, problem.penalty_value(ones), units])
    return Origin(num_rows, _signatures(problem, num_rows), objective)


def fitted(stored: Any, fresh: State) -> tuple[State, bool]:
    """Stored arrays laid out like a fresh state, and whether all of them had a place there."""
    arrays, wanted = named_arrays(stored), named_arrays(fresh)
    if "version" not in arrays:
        raise ValueError("state must be the state of an earlier result, or its arrays(), as saved and loaded")
    inputs.Checks().require(arrays["version"] == VERSION, f"state has a format other than version {VERSION}")
    for name, like in wanted.items():
        if name.startswith(("params", "origin")) and np.shape(arrays.get(name, ())) != like.shape:
            raise ValueError(f"state belongs to another problem: its {name} should have shape {like.shape}")
    fits = {name for name, like in wanted.items() if np.shape(arrays.get(name, ())) == like.shape}
    leaves = [
        jnp.asarray(arrays[name], like.dtype) if name in fits else like for name, like in wanted.items()
    ]
    whole = fits == set(arrays) and arrays["weights"].dtype == fresh.weights.dtype
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves), whole


def carry_on(plan: Plan, whole: bool, problem: Problem, fresh: State, old: State, goal: Goal) -> State:
    """The old state if the problem is the same, and otherwise a warm start from its parameters."""
    signatures = _signatures(problem, old.origin.num_rows)
    tolerance = _SAME_ROWS * jnp.abs(signatures).max(0)
    belongs = (old.origin.num_rows <= problem.num_rows) & (old.version == VERSION)
    belongs &= jnp.all(jnp.abs(signatures - old.origin.signatures) <= tolerance)
    state = warm_start(plan, problem, fresh, old.params)
    if whole:
        same = (old.origin.num_rows == problem.num_rows) & (old.step <= _random.MAX_SIZE // 2)
        same &= jnp.allclose(old.origin.objective, fresh.origin.objective, rtol=1e-6, atol=0)
        # The weights must still stand for the parameters, which depends on how sparse columns are merged.
        meant, stored = (jax.tree.leaves(params)[0] for params in (problem.params(old.weights), old.params))
        same &= jnp.allclose(meant, stored, rtol=1e-4, atol=0)
        old = old._replace(work=fresh.work, status=state.status)
        if old.polish is not None:
            # Only some rows were compared, so a verdict must not rest on a stored gradient.
            unmeasured = old.polish._replace(
                value=jnp.full_like(old.polish.value, jnp.inf),
                length=jnp.ones_like(old.polish.length),
                direction=jnp.zeros_like(old.weights),
                stalled=jnp.int32(0),
            )
            old = old._replace(polish=_loops.select(goal.wanted, unmeasured, old.polish))
        if plan.leaps and not plan.exact_metric:
            # Some states of this version hold no trail, and a leap from the start would lose the run.
            trail = jnp.where(jnp.all(old.stage.trail == problem.initial), old.weights, old.stage.trail)
            old = old._replace(stage=old.stage._replace(trail=trail))
        state = _loops.select(same, old, state)
    return state.ending(~belongs, Status.INVALID_INPUT)


def warm_start(plan: Plan, problem: Problem, fresh: State, params: Any) -> State:
    """A state at the given parameters that uses all rows at once, since a small sample would lose them."""
    weights = problem.weights(params)
    step = jnp.int32(plan.sampler.length)
    feasible = problem.prox(weights, jnp.full(len(weights), jnp.finfo(weights.dtype).eps ** 2))
    state = fresh._replace(
        weights=feasible,
        params=problem.params(feasible),
        sample_size=jnp.int32(problem.num_rows * problem.num_shards),
        step=step,
        stage=fresh.stage._replace(end=step),
    )
    return state.ending(~jnp.isfinite(weights).all(), Status.INVALID_INPUT)


def repenalise(old: Problem, new: Problem, plan: Plan, state: State) -> State:
    """A finished run's state, set to go on under other penalties with all that it knows of the losses."""
    state = state._replace(work=jnp.int32(0), status=jnp.int32(Status.RUNNING.value))
    if state.polish is None:
        return state
    known, weights, ridge = state.polish, state.weights, new.l2 - old.l2
    unknown = polish.empty(weights, plan.memory)
    shifted = unknown._replace(
        value=known.value + new.penalty_value(weights) - old.penalty_value(weights),
        gradient=known.gradient + ridge * weights,
        length=jnp.isinf(known.value).astype(weights.dtype),
        tries=jnp.int32(plan.refresh_every),  # which makes a new metric due
    )
    return state._replace(polish=shifted, measuring=jnp.asarray(True))


def _signatures(problem: Problem, num_rows: jax.Array) -> jax.Array:
    """Signatures of rows spread over the caller's first ``num_rows``."""
    rows = _random.below(0, jnp.arange(_PROBED_ROWS), num_rows).at[0].set(num_rows - 1)
    positions = position_of(jnp.minimum(rows, problem.num_rows - 1), problem.num_rows)
    one_by_one = jax.vmap(lambda position: problem.select(Rows(1, indices=position[None])).signatures()[0])
    return problem.pooled(one_by_one(positions))
