"""Look at a sample of the rows that come next: undo a bad stage, and fit the metric and the step."""

import jax
import jax.numpy as jnp

from dynajax import _loops
from dynajax._engine import certificate, metric, survey, table
from dynajax._engine.plan import Plan, Policy
from dynajax._engine.state import Accuracy, Goal, Stage, State, Status
from dynajax._problems.base import Problem

_POLISH_EXTRA_ROWS = 0.01  # a line search needs little damping
_MOST_HALVINGS = 24
_FIRST_RESURVEY = 4  # full-batch steps
_PROBED_ROWS = 1024  # to find the most curved batch among, if batches are small


def sample_size(plan: Plan, state: State) -> jax.Array:
    """The batches that the sample will hold before the next review."""
    size = plan.sampler.size(state.stage.start, state.stage.end - 1)
    return jnp.where(state.measuring | (state.stage.end >= plan.sampler.length), plan.num_batches, size)


def refresh(problem: Problem, plan: Plan, policy: Policy, state: State, goal: Goal) -> State:
    """Bring all that rests on a sample up to date, unless it shows that statistical accuracy is reached."""
    size = sample_size(plan, state)
    state = _survey(problem, plan, state, size)
    sample, stands_for = survey.draw(state.survey, problem, plan.sample_rows, state.review_seed)
    glance = sample
    if plan.glance_rows < plan.sample_rows:
        # Spread over all batches, since wide rows are overfitted by how lately they were visited.
        glance = sample.thinned(plan.glance_rows)
        stands_for = jnp.full(plan.glance_rows, plan.sample_rows / plan.glance_rows, stands_for.dtype)
    state = _safeguard(glance, plan, policy, state)

    # Whether the gap is the estimate by a whole table, at the end of a stage that was kept.
    estimated = jnp.isfinite(state.accuracy.gap) & (state.polish is not None and state.polish.tries == 0)
    will_do = certificate.estimate_will_do(plan, state, goal)
    # That estimate is compared with the noise at its own point and in its own metric.
    settling = estimated & will_do & ~state.measuring
    keeps = settling | (estimated & ~will_do & plan.reuses_metric)
    fitted = _loops.when(~keeps, lambda _: _fit_metric(sample, state, size * plan.batch_size), state.metric)
    state = state._replace(metric=fitted)

    def weigh_noise(old: State) -> State:
        point = jnp.where(settling, old.stage.trail, old.weights)
        accuracy = old.accuracy._replace(noise=certificate.noise(problem, old, point, glance, stands_for))
        new, gap = old._replace(accuracy=accuracy), accuracy.gap + certificate.rounding_gap(problem, old)
        met = gap <= accuracy.target(goal, problem.attains_zero)
        return new.ending(settling & met & certificate.estimate_will_do(plan, new, goal), Status.CONVERGED)

    # It takes a whole sample, and weights that have left the start, to tell the noise.
    ready = (size == plan.num_batches) & (state.measuring | (state.step > 0))
    state = _loops.when(goal.statistical & ready, weigh_noise, state)
    if not policy.adaptive:
        return state
    steps_on = ~state.measuring & (state.status == Status.RUNNING.value)
    smoothness = _loops.when(
        steps_on, lambda _: _smoothness(problem, plan, policy, state), state.stage.smoothness
    )
    return state._replace(stage=state.stage._replace(smoothness=smoothness))


def _survey(problem: Problem, plan: Plan, state: State, size: jax.Array) -> State:
    known, batches = state.survey, (plan.sampler.first(state.seed), size)
    if state.polish is not None:
        # Curvature moves as the weights do: survey afresh each time the count of steps has doubled.
        turn = state.polish.tries // plan.refresh_every
        stale = (state.polish.tries >= _FIRST_RESURVEY) & (turn & (turn - 1) == 0)
        known = known._replace(tiles=jnp.where(stale, 0, known.tiles))
    known = survey.extend(known, problem, plan, state.weights, state.metric, batches, state.review_seed)
    return state._replace(survey=known)


def _fit_metric(sample: Problem, state: State, rows: jax.Array) -> metric.Metric:
    """The metric of a sample that stands for so many rows on each device, or the old one if it overflows."""
    extra_rows = jnp.where(state.measuring, _POLISH_EXTRA_ROWS, 1) / rows / sample.num_shards
    if state.polish is not None:
        good, bad = state.polish.pairs, state.polish.tries - state.polish.pairs
        extra_rows *= 0.5 ** jnp.clip(good - bad, 0, _MOST_HALVINGS)  # good steps earn trust
    extra_rows = extra_rows.astype(state.weights.dtype)
    fitted = metric.fit(state.metric, sample, state.weights, extra_rows, state.measuring, state.review_seed)
    finite = jnp.isfinite(sum(leaf.sum() for leaf in jax.tree.leaves(fitted)))
    return _loops.select(finite, fitted, state.metric)


def _safeguard(sample: Problem, plan: Plan, policy: Policy, state: State) -> State:
    """If the weights have got worse, go back: to before the leap, to the stage's start, or to the very start."""
    stage, accuracy = state.stage, state.accuracy
    measured = jnp.asarray(False) if state.polish is None else state.polish.tries > 0
    reached = [state.weights, stage.trail] if policy.polishes and plan.leaps else [state.weights]
    points = [*reached, stage.anchor, sample.initial]

    def evaluate(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (index, values), weights = carry, jax.lax.select_n(carry[0], *points)
        value = sample.total(sample.losses(weights)) + sample.penalty_value(weights)
        return index + 1, values.at[index].set(value)

    def in_doubt(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        index, values = carry
        fine = values[0] <= accuracy.tolerated(accuracy.objective)
        return ~measured & ~fine & (index < (len(points) if policy.adaptive else 1))

    # A rise may come from the new rows alone, so it is the earlier points on this sample that decide.
    unknown = jnp.full(len(points), jnp.nan, stage.anchor.dtype)
    count, values = jax.lax.while_loop(in_doubt, evaluate, (jnp.int32(0), unknown))
    bound = accuracy._replace(initial=values[-1]).tolerated(jnp.fmin(values[-2], values[-1]))
    choice = jnp.argmax(((values <= bound) | (count <= 1)).at[-1].set(True)).astype(jnp.int32)
    failed, weights = choice >= len(reached), jax.lax.select_n(choice, *points)
    state = state._replace(
        weights=weights,
        stage=stage._replace(
            anchor=weights, trail=jnp.where(failed, weights, stage.trail), failures=stage.failures + failed
        ),
        accuracy=accuracy._replace(
            objective=jnp.where(measured, accuracy.objective, values[choice]),
            gap=jnp.where(choice > 0, jnp.inf, accuracy.gap),
        ),
    )
    if not policy.adaptive:
        return state
    return state._replace(
        table=table.forget(state.table, failed),
        survey=state.survey._replace(tiles=jnp.where(failed, 0, state.survey.tiles)),
        subgradient=jax.tree.map(lambda old: jnp.where(failed, 0, old), state.subgradient),
    )


def _smoothness(problem: Problem, plan: Plan, policy: Policy, state: State) -> jax.Array:
    precondition = state.metric.solve if policy.precondition else problem.plain_direction

    def of(index: jax.Array) -> jax.Array:
        batch = problem.batch((plan.sampler.first(state.seed) + index) % plan.num_batches, plan.batch_size)
        return metric.smoothness(batch, state.weights, precondition, state.review_seed)

    probes = min(plan.num_batches, max(1, _PROBED_ROWS // plan.batch_size))
    return of(jnp.int32(0)) if probes == 1 else jnp.nanmax(jax.vmap(of)(jnp.arange(probes)))
