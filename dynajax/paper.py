"""The methods of the paper's Table 3, as solvers for `dynajax.solve`.

Each takes one row a step, with no preconditioner and no safeguard, and counts a step or a snapshot's row as
one unit of work. The step sizes rest on two constants:

- ``convexity``, :math:`\\mu`: the problem's weakest ridge, unless given.
- ``smoothness``, :math:`L`: the most that any row's loss plus the ridge can curve, unless given. It must be
  given for a loss whose curvature has no known bound, such as Poisson's or your own.

References:
    Daneshmand, Lucchi and Hofmann, "Starting Small - Learning with Adaptive Sample Sizes", ICML 2016,
    https://arxiv.org/abs/1603.02839.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dynajax import _loops, _random, losses, schedules
from dynajax._engine import tiles
from dynajax._engine.plan import Plan, Policy
from dynajax._engine.sampler import Sampler
from dynajax._engine.solver import Solver
from dynajax._engine.state import Stage, State
from dynajax._problems import inputs
from dynajax._problems.base import Problem
from dynajax._problems.linear import LinearModel

__all__ = ["dynasaga", "saga", "sgd", "sgd_svrg", "ssvrg"]

StepSize = float | Callable[[jax.Array], ArrayLike]

_SCHEDULES = {"alternating": schedules.alternating(), "linear": schedules.linear()}
_GROWTH = 3  # Table 3's b
_SVRG_STEP = 1 / (10 * _GROWTH**2)
_MOST_CURVATURE = {
    losses.Huber: 1.0,
    losses.Logistic: 0.25,
    losses.Softmax: 0.5,
    losses.Squared: 1.0,
    losses.SquaredHinge: 2.0,
}


def dynasaga(
    schedule: Literal["alternating", "linear"] | schedules.Schedule = "alternating",
    *,
    step_size: StepSize | None = None,
    smoothness: float | None = None,
    convexity: float | None = None,
) -> Solver:
    r"""SAGA on a sample that starts at :math:`\kappa = L / \mu` rows and gains one every two steps.

    Args:
        schedule: ``"alternating"`` visits each row as it joins, and ``"linear"`` draws every row
            uniformly. Any `dynajax.schedules.Schedule` will do; its ``start`` replaces :math:`\kappa`.
        step_size: A number or a function of the sample size :math:`m`; by default :math:`0.3 / (L + \mu m)`.
        smoothness: :math:`L`.
        convexity: :math:`\mu`.

    Example:
        >>> import dynajax
        >>> problem = dynajax.linear_model([[1.0]] * 8, [2.0] * 8, "squared", l2=1.0, intercept=False)
        >>> dynajax.solve(problem, dynajax.paper.dynasaga(), tol=0, max_passes=20).params.coef.round(2)
        Array([1.], dtype=float32)
    """
    if isinstance(schedule, str):
        if schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be one of {list(_SCHEDULES)} or a Schedule, got {schedule!r}")
        schedule = _SCHEDULES[schedule]
    return _Saga(schedule=schedule, step_size=step_size, smoothness=smoothness, convexity=convexity)


def saga(
    *, step_size: StepSize | None = None, smoothness: float | None = None, convexity: float | None = None
) -> Solver:
    r"""SAGA on all rows from the first step.

    Args:
        step_size: :math:`0.3 / (L + \mu n)` unless given.
        smoothness: :math:`L`.
        convexity: :math:`\mu`.
    """
    return dynasaga(schedules.constant(), step_size=step_size, smoothness=smoothness, convexity=convexity)


def sgd(step_size: float | None = None, *, convexity: float | None = None) -> Solver:
    r"""Stochastic gradient descent on rows drawn with replacement. The result is the last iterate.

    Args:
        step_size: A constant, such as Table 3's 0.05 and 0.005. Unless it is given, step
            :math:`t = 1, 2, \dots` has :math:`0.1 / (0.1 + \mu t)`.
        convexity: :math:`\mu`.
    """
    return _Sgd(step_size=step_size, convexity=convexity)


def ssvrg(
    step_size: float = _SVRG_STEP,
    *,
    inner_steps: int | None = None,
    smoothness: float | None = None,
    convexity: float | None = None,
) -> Solver:
    r"""Streaming SVRG.

    Each round averages the gradient at a snapshot over a batch, then takes from 1 to :math:`m` SVRG steps,
    uniformly at random, on draws from all rows. The batch starts at :math:`\kappa = L / \mu` rows and
    triples until it holds them all.

    Args:
        step_size: :math:`\eta`, which is not divided by :math:`L`.
        inner_steps: :math:`m`; :math:`\kappa / \eta` unless given.
        smoothness: :math:`L`.
        convexity: :math:`\mu`.

    References:
        Frostig, Ge, Kakade and Sidford, "Competing with the Empirical Risk Minimizer in a Single Pass", 2015.
    """
    return _Svrg(
        mixed=False, step_size=step_size, inner_steps=inner_steps, smoothness=smoothness, convexity=convexity
    )


def sgd_svrg(
    step_size: float = _SVRG_STEP,
    *,
    inner_steps: int | None = None,
    smoothness: float | None = None,
    convexity: float | None = None,
) -> Solver:
    """`ssvrg`, with the same arguments, but a draw from outside the batch takes a plain gradient step.

    References:
        Babanezhad et al., "Stop Wasting My Gradients: Practical SVRG", 2015.
    """
    return _Svrg(
        mixed=True, step_size=step_size, inner_steps=inner_steps, smoothness=smoothness, convexity=convexity
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Method(Solver):
    """The settings that all of Table 3 shares."""

    schedule: schedules.Schedule = dataclasses.field(default_factory=schedules.constant)
    batch_size: int | None = 1
    precondition: bool = False
    reshuffle: bool = False
    smoothness: float | None = None
    convexity: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("smoothness", "convexity"):
            if getattr(self, name) is not None:
                _require_positive(name, getattr(self, name))

    def init(self, problem: Problem, key: jax.Array) -> State:
        checks = inputs.Checks()
        if self.needs_convexity:
            positive = jnp.greater(self.mu(problem), 0)
            checks.require(positive, "this method needs l2 > 0 on every column, or convexity=")
        return super().init(dataclasses.replace(problem, valid=problem.valid & checks.valid), key)

    @property
    def policy(self) -> Policy:
        return Policy(precondition=False, adaptive=False)

    @property
    def needs_convexity(self) -> bool:
        """Whether the method would quietly become another one at zero."""
        return True

    def mu(self, problem: Problem) -> ArrayLike:
        return problem.least_l2 if self.convexity is None else self.convexity

    def measured_stage(self, problem: Problem, plan: Plan) -> Stage:
        """The engine's first stage, with the paper's L."""
        smoothness = _row_smoothness(problem, plan) if self.smoothness is None else self.smoothness
        stage = Solver.first_stage(self, problem, plan)
        return stage._replace(smoothness=jnp.asarray(smoothness, problem.initial.dtype))

    def kappa(self, problem: Problem, stage: Stage) -> jax.Array:
        return stage.smoothness / self.mu(problem)


class _OwnOrder(Sampler):
    """Admits the rows in an order of the seed's own, so that runs with different keys are independent.

    The engine's samples are stretches of one order, whose luck no mean over keys can remove.
    """

    def draw(self, seed: jax.Array, start: ArrayLike, step: jax.Array) -> jax.Array:
        return _random.permute(_random.scramble(~seed, 1), super().draw(seed, start, step), self.num_batches)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Saga(_Method):
    def plan(self, problem: Problem) -> Plan:
        plan = super().plan(problem)
        return dataclasses.replace(plan, sampler=_OwnOrder(**vars(plan.sampler)))

    @property
    def needs_convexity(self) -> bool:
        return self.schedule.start is None and self.schedule != schedules.constant()

    def first_stage(self, problem: Problem, plan: Plan) -> Stage:
        if self.step_size is not None and not self.needs_convexity:
            return super().first_stage(problem, plan)
        stage = self.measured_stage(problem, plan)
        if not self.needs_convexity:
            return stage
        return stage._replace(start=_count(self.kappa(problem, stage), problem.num_rows))

    def step_length(self, problem: Problem, plan: Plan, stage: Stage, size: jax.Array) -> ArrayLike:
        if self.step_size is not None:
            return super().step_length(problem, plan, stage, size)
        return 0.3 / (stage.smoothness + self.mu(problem) * size.astype(stage.smoothness.dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Sgd(_Method):
    """Its table is a moving average of the gradients, which only tells the engine when to test for an end."""

    step_size: float | None

    def __post_init__(self) -> None:
        if self.step_size is not None:
            _require_positive("step_size", self.step_size)
        super().__post_init__()

    @property
    def needs_convexity(self) -> bool:
        return self.step_size is None

    def empty_table(self, problem: Problem, plan: Plan) -> jax.Array:
        return jnp.zeros_like(problem.initial)

    def mean_gradient(self, state: State) -> tuple[jax.Array, jax.Array]:
        return state.table, jnp.asarray(False)

    def run_stage(self, problem: Problem, plan: Plan, state: State, count: jax.Array) -> State:
        mu = self.mu(problem)

        def sgd_step(step: jax.Array, row: jax.Array, weights: jax.Array, mean: jax.Array) -> tuple:
            gradient = problem.batch(row, 1).gradient(weights)
            length = self.step_size or 0.1 / (0.1 + mu * (step + 1).astype(weights.dtype))
            weights = problem.plain_step(weights, gradient + problem.l2 * weights, length)
            return weights, mean + (gradient - mean) / problem.num_rows

        return _run(sgd_step, plan, state, count)


class _Round(NamedTuple):
    """SVRG's table.

    Attributes:
        snapshot: The weights at the round's start.
        mean: Their mean gradient over as much of the batch as has been read.
        first: The batch's first row. The rows are in random order, so it runs on from there.
        size: The rows in the batch.
        steps: The steps to take once the batch is read.
        done: The rows read and steps taken so far.
    """

    snapshot: jax.Array
    mean: jax.Array
    first: jax.Array
    size: jax.Array
    steps: jax.Array
    done: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Svrg(_Method):
    step_size: float
    mixed: bool
    inner_steps: int | None

    def __post_init__(self) -> None:
        _require_positive("step_size", self.step_size)
        super().__post_init__()
        steps = self.inner_steps
        if not (steps is None or (isinstance(steps, numbers.Integral) and 1 <= steps <= _random.MAX_SIZE)):
            raise ValueError(f"inner_steps must be a whole number from 1 to 2**31 - 1, got {steps!r}")

    def first_stage(self, problem: Problem, plan: Plan) -> Stage:
        return self.measured_stage(problem, plan)

    def empty_table(self, problem: Problem, plan: Plan) -> _Round:
        zero = jnp.int32(0)
        return _Round(problem.initial, jnp.zeros_like(problem.initial), zero, zero, zero, zero)

    def mean_gradient(self, state: State) -> tuple[jax.Array, jax.Array]:
        return state.table.mean, jnp.asarray(False)

    def run_stage(self, problem: Problem, plan: Plan, state: State, count: jax.Array) -> State:
        num_rows, kappa = problem.num_rows, self.kappa(problem, state.stage)
        least, most_steps = _count(kappa, num_rows), self.inner_steps or _count(kappa / self.step_size)

        def begin_round(step: jax.Array, weights: jax.Array, last: _Round) -> _Round:
            seed = _random.scramble(~state.seed, step)
            return last._replace(
                snapshot=weights,
                first=_random.below(seed, 0, num_rows),
                size=jnp.where(
                    last.size > num_rows // _GROWTH, num_rows, jnp.maximum(_GROWTH * last.size, least)
                ),
                steps=1 + _random.below(seed, 1, most_steps),
                done=jnp.int32(0),
            )

        def svrg_step(step: jax.Array, row: jax.Array, weights: jax.Array, now: _Round) -> tuple:
            now = _loops.select(now.done - now.size == now.steps, begin_round(step, weights, now), now)
            reading = now.done < now.size
            batch = problem.batch(jnp.where(reading, (now.first + now.done) % num_rows, row), 1)
            surprise = batch.gradient(now.snapshot) - now.mean
            corrected = (row - now.first) % num_rows < now.size if self.mixed else True
            gradient = batch.gradient(weights) - jnp.where(corrected, surprise, 0) + problem.l2 * weights
            moved = problem.plain_step(weights, gradient, self.step_size)
            mean = jnp.where(reading, now.mean + surprise / (now.done + 1).astype(weights.dtype), now.mean)
            return jnp.where(reading, weights, moved), now._replace(mean=mean, done=now.done + 1)

        return _run(svrg_step, plan, state, count)


def _run(update: Callable[..., tuple], plan: Plan, state: State, count: jax.Array) -> State:
    """Apply ``update(step, row, weights, table)`` ``count`` times, with uniformly drawn rows."""

    def apply(step: jax.Array, live: jax.Array, carry: tuple) -> tuple:
        row = plan.sampler.draw(state.seed, state.stage.start, step)
        return _loops.select(live, update(step, row, *carry), carry)

    carry = state.weights, state.table
    weights, table = _loops.repeat(apply, carry, state.step, count, plan.scan_length, tiny=True)
    return state._replace(weights=weights, table=table, step=state.step + count, work=state.work + count)


def _require_positive(name: str, value: object) -> None:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < np.inf):
        raise ValueError(f"{name} must be a positive number, got {value!r}")


def _count(number: jax.Array, most: int = _random.MAX_SIZE // 2) -> jax.Array:
    """The number rounded up, from 1 to ``most``."""
    return jnp.clip(jnp.ceil(jnp.fmin(number, most)).astype(jnp.int32), 1, most)


def _row_smoothness(problem: Problem, plan: Plan) -> jax.Array:
    """The largest curvature of one weighted row's loss plus the ridge, in the user's units."""
    if not isinstance(problem, LinearModel) or type(problem.loss) not in _MOST_CURVATURE:
        raise ValueError("no bound on this loss's curvature is known, so pass smoothness=")
    centre = jnp.pad(problem.centre, (0, problem.intercept))

    def longest(index: jax.Array) -> jax.Array:
        tile = problem.batch(index, min(plan.tile, problem.num_rows))
        # The rows are stored with the centre taken off.
        squares = tile.rows.squared().times(jnp.ones_like(centre)) + 2 * tile.rows.times(centre)
        return tile.weighted(squares + centre @ centre).max()

    with jax.default_matmul_precision("highest"):
        square = jax.lax.map(longest, jnp.arange(tiles.count(problem, plan.tile))).max()
    return _MOST_CURVATURE[type(problem.loss)] * square + (problem.l2.ravel() * problem.unit**2).max()
