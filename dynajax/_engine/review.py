"""What happens between stages: which work is due, and the end of a stage."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from dynajax import _loops, _random
from dynajax._engine import certificate, proximal
from dynajax._engine.measure import measure
from dynajax._engine.plan import Plan, Policy
from dynajax._engine.refresh import refresh, sample_size
from dynajax._engine.state import Goal, State, Status
from dynajax._problems.base import Problem

MeanGradient = Callable[[State], tuple[jax.Array, jax.Array]]

_MAX_FAILURES = 3
_LEAST_PROGRESS = 4  # the factor by which a pass must cut the gap for stochastic steps to go on
_LEAP_GAIN = 2  # the least by which the weights are expected to be ahead of the table's mean
_NEAR = 1000  # within this many times the target, the true gradient is about to be needed anyway
_LONGEST_REFRESH = 4  # in the plan's intervals


def review(
    problem: Problem, plan: Plan, policy: Policy, state: State, goal: Goal, mean_gradient: MeanGradient
) -> State:
    """Do whatever is due. Each costly piece appears once, which keeps the program small."""
    stage_over = ~state.measuring & (state.step >= state.stage.end)
    state = _loops.when(
        stage_over, lambda state: _close_stage(problem, plan, policy, state, goal, mean_gradient), state
    )
    running = state.status == Status.RUNNING.value
    # A stage's end leaves the measurement to the next turn, so that a pause can come between them.
    measures = running & ~stage_over & state.measuring & _affords_pass(plan, state, goal)
    due = running & stage_over
    if not (policy.precondition or policy.adaptive):
        # Only a certificate needs a metric.
        due &= goal.wanted & (sample_size(plan, state) == plan.num_batches)
    if plan.rank and plan.core_rank and len(plan.stage_ends) > 2:
        # A costly metric that has seen all rows is good enough for the first full-batch steps.
        due &= ~(
            state.measuring & (state.table.filled == plan.num_batches) & jnp.isfinite(state.stage.estimate)
        )
    if state.polish is not None:
        due |= measures & _metric_is_old(plan, state.polish.tries)
    state = _loops.when(due, lambda state: refresh(problem, plan, policy, state, goal), state)
    state = _loops.when(measures, lambda state: measure(problem, plan, state, goal), state)
    spent = jnp.where(state.measuring, ~_affords_pass(plan, state, goal), state.work >= goal.budget)
    return state.ending(spent, Status.OUT_OF_BUDGET)


def _affords_pass(plan: Plan, state: State, goal: Goal) -> jax.Array:
    return goal.budget - state.work >= plan.num_batches


def _metric_is_old(plan: Plan, count: jax.Array) -> jax.Array:
    """Newton's method needs each new Hessian, but a rough stand-in gains little from being fresh."""
    turn, rest = jnp.divmod(count, plan.refresh_every)
    return (
        (turn > 0)
        & (rest == 0)
        & (plan.exact_metric | (turn & (turn - 1) == 0) | (turn % _LONGEST_REFRESH == 0))
    )


def _next_end(plan: Plan, step: jax.Array) -> jax.Array:
    """The next of the plan's stage ends, but no more than two passes on, or one after the last."""
    ends = np.array([*plan.stage_ends, _random.MAX_SIZE], np.int32)
    most = jnp.where(step < plan.sampler.length, 2, 1) * plan.num_batches
    return step + jnp.where(ends > step, jnp.minimum(ends - step, most), most).min()


def _close_stage(
    problem: Problem, plan: Plan, policy: Policy, state: State, goal: Goal, mean_gradient: MeanGradient
) -> State:
    """Estimate the gap, then stop, turn to the true gradient, or begin another stage."""
    stage, accuracy = state.stage, state.accuracy
    gradient, covered = mean_gradient(state)
    complete = state.step >= max(1, plan.sampler.length)
    leaps = policy.polishes and plan.exact_metric
    start = state.point._replace(weights=stage.trail) if leaps else state.point
    landed, estimate = proximal.newton(problem, state.metric, start, gradient + problem.l2 * start.weights)
    if leaps:
        # The table's mean is nearly the true gradient at the trail, so Newton's step from there is free.
        state = state._replace(**_loops.select(state.table.filled > 0, landed, state.point)._asdict())
    # On sparse rows the noise rests on the same diagonal as the estimate, so their ratio is about right.
    calibrated = policy.polishes and (plan.exact_metric or plan.has_head)
    estimate *= 1 / _LEAP_GAIN if calibrated else accuracy.optimism
    known = covered if policy.polishes else (policy.precondition | policy.adaptive | goal.wanted)
    estimate = jnp.where(complete & known, estimate, jnp.inf)
    target = accuracy.target(goal, problem.attains_zero)

    measuring = estimate <= target
    if policy.polishes:
        pays = plan.has_head or (leaps and not plan.few_batches)
        stalled = complete & ~(pays & (estimate < stage.estimate / _LEAST_PROGRESS))
        near = (estimate <= _NEAR * target) & ~(goal.statistical & plan.has_head)
        measuring = near | stalled | (stage.failures >= _MAX_FAILURES)
    state = state._replace(
        measuring=measuring,
        stage=stage._replace(end=_next_end(plan, state.step), estimate=estimate),
        accuracy=accuracy._replace(gap=jnp.where(covered, estimate, jnp.inf)),
    )
    diverged = ~jnp.isfinite(state.weights).all() & (not policy.adaptive)
    state = state.ending(diverged, Status.DIVERGED)
    if not plan.exact_metric:
        return state  # a metric with a head accepts its estimate in the refresh, which finds the noise
    return certificate.accept_estimate(problem, state, goal, accuracy.quadratic)
