"""What happens between stages: the safeguard, the metric, and the decision to stop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dynajax import _loops, _random
from dynajax._engine import certificate, metric, polish, proximal, survey, table, tiles
from dynajax._engine.plan import Plan
from dynajax._engine.state import Accuracy, Goal, Stage, State, Status
from dynajax._problems.base import Problem

_TOLERATED_RISE = 0.1  # of the initial objective; a stage that does worse is undone
_MAX_FAILURES = 3
_LEAST_PROGRESS = 4  # the factor by which a pass must cut the gap for stochastic steps to go on
_NEWTON_GAIN = 6  # the least factor by which a step in an exact metric is expected to cut a small gap
_NEAR = 1000  # within this many times the target, the true gradient is about to be needed anyway
_POLISH_EXTRA_ROWS = 0.01
_PROBED_ROWS = 1024  # to find the most curved batch among, if batches are small


MeanGradient = Callable[[State], tuple[jax.Array, jax.Array]]


class Policy(NamedTuple):
    """How much the solver may decide by itself.

    Attributes:
        precondition: Whether steps are taken in the metric.
        adaptive: Whether the solver chooses the step size, and may undo a stage.
    """

    precondition: bool
    adaptive: bool

    @property
    def polishes(self) -> bool:
        return self.precondition and self.adaptive


def review(
    problem: Problem, plan: Plan, policy: Policy, state: State, goal: Goal, mean_gradient: MeanGradient
) -> State:
    """Do whatever is due. Each costly piece appears once, which keeps the program small."""
    stage_over = ~state.measuring & (state.step >= state.stage.end)
    state = _loops.when(
        stage_over, lambda state: _close_stage(problem, plan, policy, state, goal, mean_gradient), state
    )
    due = stage_over & (policy.precondition | policy.adaptive | (goal.wanted & _whole_sample(plan, state)))
    if state.polish is not None:
        due |= state.measuring & _affords_pass(plan, state, goal) & _metric_is_old(plan, state)
    due &= state.status == Status.RUNNING.value
    state = _loops.when(due, lambda state: _refresh(problem, plan, policy, state, goal), state)
    due = state.measuring & _affords_pass(plan, state, goal) & (state.status == Status.RUNNING.value)
    # A stage's end leaves the measurement to the next turn, so that a pause can come between them.
    state = _loops.when(due & ~stage_over, lambda state: _measure(problem, plan, state, goal), state)
    spent = jnp.where(state.measuring, ~_affords_pass(plan, state, goal), state.work >= goal.budget)
    return state.ending(spent, Status.OUT_OF_BUDGET)


def _affords_pass(plan: Plan, state: State, goal: Goal) -> jax.Array:
    return goal.budget - state.work >= plan.num_batches


def _metric_is_old(plan: Plan, state: State) -> jax.Array:
    assert state.polish is not None
    return (state.polish.count > 0) & (state.polish.count % plan.refresh_every == 0)


def _sample_size(plan: Plan, state: State) -> jax.Array:
    """The batches that the sample will hold before the next review."""
    size = plan.sampler.size(state.stage.start, state.stage.end - 1)
    return jnp.where(state.measuring | (state.stage.end >= plan.sampler.length), plan.num_batches, size)


def _whole_sample(plan: Plan, state: State) -> jax.Array:
    return _sample_size(plan, state) == plan.num_batches


def _next_end(plan: Plan, step: jax.Array) -> jax.Array:
    """The next of the plan's stage ends, but no more than a pass on."""
    ends = np.array([*plan.stage_ends, _random.MAX_SIZE], np.int32)
    return step + jnp.minimum(jnp.where(ends > step, ends - step, plan.num_batches).min(), plan.num_batches)


def _refresh(problem: Problem, plan: Plan, policy: Policy, state: State, goal: Goal) -> State:
    """Sample the rows that the next stage will use, undo a bad stage, and fit the metric."""
    seed = state.review_seed
    size = _sample_size(plan, state)
    known = state.survey
    if state.polish is not None:
        # Curvature moves as the weights do: survey afresh each time the count of steps has doubled.
        turn = state.polish.count // plan.refresh_every
        stale = state.measuring & (state.polish.count >= 4) & (turn & (turn - 1) == 0)
        known = known._replace(tiles=jnp.where(stale, 0, known.tiles))
    batches = plan.sampler.first(state.seed), size
    state = state._replace(
        survey=survey.extend(known, problem, plan, state.weights, state.metric, batches, seed)
    )
    sample, stands_for = survey.draw(state.survey, problem, plan.sample_rows, seed)
    state = _safeguard(sample, policy, state)

    extra_rows = (
        jnp.where(state.measuring, _POLISH_EXTRA_ROWS, 1) / (size * plan.batch_size) / problem.num_shards
    )
    fitted = metric.fit(state.metric, sample, state.weights, extra_rows.astype(state.weights.dtype), seed)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(fitted)]).all()
    state = state._replace(metric=_loops.select(finite, fitted, state.metric))

    def find_noise(accuracy: Accuracy) -> Accuracy:
        return accuracy._replace(noise=certificate.noise(problem, state, sample, stands_for, seed))

    def find_smoothness(stage: Stage) -> Stage:
        return stage._replace(smoothness=_smoothness(problem, plan, policy, state, seed))

    wanted = goal.statistical & (size == plan.num_batches)
    state = state._replace(accuracy=_loops.when(wanted, find_noise, state.accuracy))
    if policy.adaptive:
        state = state._replace(stage=_loops.when(~state.measuring, find_smoothness, state.stage))
    return state


def _safeguard(sample: Problem, policy: Policy, state: State) -> State:
    """Go back to the stage's start, or to the very start, if the weights have got worse."""
    stage, accuracy = state.stage, state.accuracy
    points = jnp.stack([state.weights, stage.anchor, sample.initial])
    values = jax.vmap(lambda point: sample.total(sample.losses(point)) + sample.penalty_value(point))(points)
    bound = jnp.fmin(values[1], values[2]) + _TOLERATED_RISE * jnp.abs(values[2])
    measured = False if state.polish is None else state.polish.count > 0
    choice = jnp.argmax((values <= bound).at[0].max(measured | (not policy.adaptive)).at[2].set(True))
    failed = choice > 0
    state = state._replace(
        weights=points[choice],
        stage=stage._replace(anchor=points[choice], failures=stage.failures + failed),
        accuracy=accuracy._replace(objective=jnp.where(measured, accuracy.objective, values[choice])),
    )
    if not policy.adaptive:
        return state
    state = state._replace(survey=state.survey._replace(tiles=jnp.where(failed, 0, state.survey.tiles)))
    subgradient = jax.tree.map(lambda old: jnp.where(failed, 0, old), state.subgradient)
    return state._replace(table=table.forget(state.table, failed), subgradient=subgradient)


def _smoothness(problem: Problem, plan: Plan, policy: Policy, state: State, seed: jax.Array) -> jax.Array:
    precondition = state.metric.solve if policy.precondition else problem.plain_direction

    def of(index: jax.Array) -> jax.Array:
        batch = problem.batch((plan.sampler.first(state.seed) + index) % plan.num_batches, plan.batch_size)
        return metric.smoothness(batch, state.weights, precondition, seed)

    probes = min(plan.num_batches, -(-_PROBED_ROWS // plan.batch_size))
    return of(jnp.int32(0)) if probes == 1 else jnp.nanmax(jax.vmap(of)(jnp.arange(probes)))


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
        state = state._replace(**_loops.select(state.table.count > 0, landed, state.point)._asdict())
    estimate *= 1 / _NEWTON_GAIN if leaps else accuracy.optimism
    known = covered if policy.polishes else (policy.precondition | policy.adaptive | goal.wanted)
    estimate = jnp.where(complete & known, estimate, jnp.inf)
    target = accuracy.target(goal, problem.attains_zero)

    trusted = goal.statistical & covered & plan.exact_metric
    done = trusted & (estimate + certificate.rounding_gap(problem, state) <= target)
    if policy.polishes:
        stalled = complete & ~(estimate < stage.estimate / _LEAST_PROGRESS)
        measuring = (estimate <= _NEAR * target) | stalled | (stage.failures >= _MAX_FAILURES)
    else:
        measuring = estimate <= target
    state = state._replace(
        measuring=measuring,
        stage=stage._replace(end=_next_end(plan, state.step), estimate=estimate),
        accuracy=accuracy._replace(gap=jnp.where(covered, estimate, jnp.inf)),
    )
    diverged = ~jnp.isfinite(state.weights).all() & (not policy.adaptive)
    return state.ending(diverged, Status.DIVERGED).ending(done, Status.CONVERGED)


def _evaluate(problem: Problem, plan: Plan, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The objective and the gradient of its smooth part."""
    loss, gradient = tiles.total(
        problem, plan.tile, lambda tile: (tile.total(tile.losses(weights)), tile.gradient(weights))
    )
    value = loss / problem.num_rows + problem.penalty_value(weights)
    return value, gradient / problem.num_rows + problem.l2 * weights


def _measure(problem: Problem, plan: Plan, state: State, goal: Goal) -> State:
    """Spend a pass on the true gradient, and stop if it earns a certificate."""
    if state.polish is None:
        value, gradient = _evaluate(problem, plan, state.weights)
        state = state._replace(work=state.work + plan.num_batches, measuring=jnp.asarray(False))
        moved = jnp.isfinite(value)
    else:
        point, new = polish.trial(state.polish, state.weights), state.polish.length > 0
        known = state.polish.value, state.polish.gradient
        value, gradient = _loops.when(new, lambda _: _evaluate(problem, plan, point), known)
        state = state._replace(work=state.work + new * plan.num_batches)
        state, moved = _judge(problem, state, value, gradient)
    state = _loops.when(moved, lambda state: _assess(problem, plan, state, goal, value, gradient), state)
    if state.polish is None:
        return state
    progress, stuck = polish.note_progress(state.polish, state.accuracy.gap)
    return state._replace(polish=progress).ending(stuck & goal.wanted, Status.PRECISION_LIMIT)


def _judge(problem: Problem, state: State, value: jax.Array, gradient: jax.Array) -> tuple[State, jax.Array]:
    assert state.polish is not None
    # The safeguard sees only a sample, so the first true value may still be bad. Then start over.
    unmeasured, initial = jnp.isinf(state.polish.value), state.accuracy.initial
    bad = unmeasured & ~(value <= initial + _TOLERATED_RISE * jnp.abs(initial))
    state, moved = polish.judge(problem, state, state.polish, jnp.where(bad, jnp.nan, value), gradient)
    state = state.ending(unmeasured & ~moved & jnp.all(state.weights == problem.initial), Status.DIVERGED)
    return state._replace(weights=jnp.where(unmeasured & ~moved, problem.initial, state.weights)), moved


def _assess(
    problem: Problem, plan: Plan, state: State, goal: Goal, value: jax.Array, gradient: jax.Array
) -> State:
    """Estimate the gap from the true gradient, and certify it if it looks small enough."""
    newton, estimate = proximal.newton(problem, state.metric, state.point, gradient)
    if state.polish is not None:
        state, estimate = polish.propose(problem, state, state.polish, newton, estimate)
    accuracy = state.accuracy._replace(objective=value, gap=estimate * state.accuracy.optimism)
    state, target = state._replace(accuracy=accuracy), accuracy.target(goal, problem.attains_zero)

    if state.polish is not None and plan.exact_metric:
        # As at the end of a stage, statistical accuracy may rest on what Newton's step is expected to leave.
        gap = estimate / _NEWTON_GAIN
        done = (
            goal.statistical
            & (estimate > target)
            & (gap + certificate.rounding_gap(problem, state) <= target)
        )
        done &= state.polish.count == 1
        landed = state._replace(
            **newton._asdict(), accuracy=accuracy._replace(gap=gap), polish=polish.empty(gradient)
        )
        state = _loops.select(done, landed, state).ending(done, Status.CONVERGED)

    def certify(state: State) -> State:
        gap, direction = certificate.certify(problem, plan, state, gradient, newton, target)
        rounding = certificate.rounding_gap(problem, state)
        optimism = jnp.fmin(jnp.fmax(gap / estimate, 1), _LEAST_PROGRESS**2)
        state = state._replace(accuracy=accuracy._replace(gap=gap + rounding, optimism=optimism))
        if state.polish is not None:
            # The quasi-Newton model has missed a direction, which Newton's step has found.
            missed = jnp.isfinite(gap) & (gap > _LEAST_PROGRESS**2 * estimate)
            direction = jnp.where(missed, polish.onto_face(problem, state, direction), state.polish.direction)
            state = state._replace(polish=state.polish._replace(direction=direction))
        state = state.ending(gap + rounding <= target, Status.CONVERGED)
        return state.ending((gap <= target) & (rounding > target / 2), Status.PRECISION_LIMIT)

    return _loops.when(estimate * accuracy.optimism <= target, certify, state)
