"""SAGA and DynaSAGA as optax transformations, on the solver's own sampler and gradient table."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from dynajax import _random, schedules
from dynajax._engine import table
from dynajax._engine.sampler import Sampler
from dynajax._problems.base import source_of

__all__ = [
    "ScaleByDynaSagaState",
    "ScaleBySagaState",
    "dynasaga",
    "next_indices",
    "scale_by_dynasaga",
    "scale_by_saga",
    "upcoming_indices",
]

_START_BATCHES = 8
_HOLDING_BACK = (
    optax.ApplyIfFiniteState,
    optax.ConditionallyMaskState,
    optax.ConditionallyTransformState,
    optax.MultiStepsState,
    optax.contrib.SAMState,
)


class ScaleBySagaState(NamedTuple):
    """The state of `scale_by_saga`.

    Attributes:
        table: The last gradient of each sample.
        skipped: How many gradients were left out for a bad index or a value that is not finite.
        claims: Where in its last batch each sample stood.
    """

    table: table.Table
    skipped: jax.Array
    claims: jax.Array


class ScaleByDynaSagaState(NamedTuple):
    """The state of `scale_by_dynasaga`.

    Attributes:
        table: The last gradient of each batch.
        skipped: How many steps were left out for a gradient that is not finite.
        step: The number of updates so far.
        seed: The sampler's random bits.
        slot: The table's entry for the next batch.
        indices: That batch's samples.
        settings: The sizes and the schedule, as an array that any checkpoint can hold.
    """

    table: table.Table
    skipped: jax.Array
    step: jax.Array
    seed: jax.Array
    slot: table.Slot
    indices: jax.Array
    settings: jax.Array


def dynasaga(
    num_samples: int,
    learning_rate: optax.ScalarOrSchedule,
    batch_size: int | None = None,
    *,
    schedule: schedules.Schedule | None = None,
    key: jax.Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""DynaSAGA: SAGA on a sample that starts small and grows.

    The optimiser chooses the data: ``update`` takes the gradient :math:`g` on `next_indices`. If that
    batch's last gradient was :math:`\alpha`, and :math:`\bar\alpha` is the mean of the last gradients of
    all batches seen so far, the update is

    .. math:: -\eta (g - \alpha + \bar\alpha),

    or :math:`-\eta g` on a first visit. A gradient that is not finite gives a zero update.

    Args:
        num_samples: The number of rows, or with ``batch_size=None`` of your own fixed batches.
        learning_rate: :math:`\eta`, as a number or an optax schedule.
        batch_size: Rows per step, whose gradients ``update`` takes stacked on axis 0. With ``None``,
            it takes the ordinary gradient of one sample, shaped like the parameters.
        schedule: How the sample grows: by default `dynajax.schedules.alternating`, from eight batches.
        key: Seeds the order of the batches.

    Returns:
        A transformation whose state holds one copy of the parameters for each batch.

    Example:
        >>> import dynajax, jax, jax.numpy as jnp, optax
        >>> data = jnp.arange(10.0)
        >>> gradients = jax.vmap(jax.grad(lambda mean, x: (mean - x) ** 2 / 2), (None, 0))
        >>> optimizer = dynajax.optax.dynasaga(len(data), 0.2, batch_size=2)
        >>> def step(_, carry):
        ...     mean, state = carry
        ...     rows = dynajax.optax.next_indices(state)
        ...     updates, state = optimizer.update(gradients(mean, data[rows]), state)
        ...     return optax.apply_updates(mean, updates), state
        >>> mean, _ = jax.lax.fori_loop(0, 200, step, (0.0, optimizer.init(0.0)))
        >>> round(float(mean), 4)
        4.5

    References:
        Daneshmand, Lucchi and Hofmann, Starting Small: Learning with Adaptive Sample Sizes, ICML 2016.
    """
    return optax.chain(
        scale_by_dynasaga(num_samples, batch_size, schedule=schedule, key=key),
        optax.scale_by_learning_rate(learning_rate),
    )


def scale_by_dynasaga(
    num_samples: int,
    batch_size: int | None = None,
    *,
    schedule: schedules.Schedule | None = None,
    key: jax.Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The gradient estimate of `dynasaga`, to chain with weight decay, clipping or momentum."""
    batches = _Batches.plan(
        num_samples, batch_size, schedules.alternating() if schedule is None else schedule
    )

    def init(params: optax.Params) -> ScaleByDynaSagaState:
        memory, step = _empty_table(batches.sampler.num_batches, params), jnp.int32(0)
        seed = jax.random.bits(jax.random.key(0) if key is None else key, dtype=jnp.uint32)
        batch, indices = _draw(batches, seed, step)
        slot, settings = table.read(memory, batch), jnp.asarray(batches.encode())
        return ScaleByDynaSagaState(memory, jnp.int32(0), step, seed, slot, indices, settings)

    def update(
        updates: optax.Updates, state: ScaleByDynaSagaState, params: optax.Params | None = None, **_: Any
    ) -> tuple[optax.Updates, ScaleByDynaSagaState]:
        gradients = _checked(updates, state.table, batches.shape)
        gradient = jax.tree.map(functools.partial(batches.mean, state.slot.place), gradients)
        finite = _finite(gradient, ())
        estimate, memory = table.visit(state.table, state.slot, gradient, lambda entry: entry, finite)
        batch, indices = _draw(batches, state.seed, state.step + 1)
        return optax.tree.cast_like(estimate, updates), state._replace(
            table=memory,
            skipped=state.skipped + (~finite).astype(jnp.int32),
            step=state.step + 1,
            slot=table.read(memory, batch),
            indices=indices,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def scale_by_saga(num_samples: int) -> optax.GradientTransformationExtraArgs:
    r"""SAGA's gradient estimate, for samples that you choose.

    ``update(gradients, state, indices=...)`` takes a vector of indices and their gradients stacked on
    axis 0, or one index and an ordinary gradient. It returns the mean over those samples of

    .. math:: g_i - \alpha_i + \bar\alpha,

    in the terms of `dynasaga`. A repeated index counts once. An index outside ``[0, num_samples)``, such
    as a padding of -1, and a gradient that is not finite do not count.

    Args:
        num_samples: The number of rows, or of your own fixed batches.

    Returns:
        A transformation whose state holds one copy of the parameters for each sample.

    Example:
        >>> import dynajax, jax.numpy as jnp
        >>> saga = dynajax.optax.scale_by_saga(2)
        >>> _, state = saga.update(jnp.array([1.0, 3.0]), saga.init(0.0), indices=jnp.array([0, 1]))
        >>> estimate, state = saga.update(5.0, state, indices=0)
        >>> float(estimate)  # 5 - 1 + (1 + 3) / 2
        6.0

    References:
        Defazio, Bach and Lacoste-Julien, SAGA: A Fast Incremental Gradient Method With Support for
        Non-Strongly Convex Composite Objectives, NIPS 2014.
    """
    num_samples = _size("num_samples", num_samples)

    def init(params: optax.Params) -> ScaleBySagaState:
        return ScaleBySagaState(
            _empty_table(num_samples, params), jnp.int32(0), jnp.zeros(num_samples, jnp.int32)
        )

    def update(
        updates: optax.Updates,
        state: ScaleBySagaState,
        params: optax.Params | None = None,
        *,
        indices: ArrayLike,
        **_: Any,
    ) -> tuple[optax.Updates, ScaleBySagaState]:
        index = jnp.asarray(indices)
        if index.ndim > 1 or not jnp.issubdtype(index.dtype, jnp.integer):
            raise ValueError(f"indices must be an integer or a vector of them, got {jax.typeof(index)}")
        gradients = _checked(updates, state.table, index.shape)
        if index.ndim == 0:
            index, gradients = jax.tree.map(lambda leaf: leaf[None], (index, gradients))
        index, places = index.astype(int), jnp.arange(len(index), dtype=jnp.int32)
        usable = (index >= 0) & (index < num_samples) & _finite(gradients, index.shape)
        # Of the places that hold one index, a single claim survives. A sort would cost more than the step.
        claims = state.claims.at[jnp.where(usable, index, num_samples)].set(places, mode="drop")
        counted = usable & (claims[index] == places)
        # The slot cannot be read ahead. A branch keeps the read before the write, and the table in place.
        slot = jax.lax.cond(usable.any(), table.read, _blank, state.table, index)
        add_up = functools.partial(jax.tree.map, lambda leaf: leaf.sum(0))
        total, memory = table.visit(state.table, slot, gradients, add_up, counted)
        estimate = jax.tree.map(lambda leaf: leaf / jnp.maximum(counted.sum(), 1).astype(leaf.dtype), total)
        skipped = state.skipped + jnp.sum(~usable, dtype=jnp.int32)
        return optax.tree.cast_like(estimate, updates), ScaleBySagaState(memory, skipped, claims)

    return optax.GradientTransformationExtraArgs(init, update)


def next_indices(state: Any) -> jax.Array:
    """The samples whose gradients the next ``update`` of `dynasaga` takes.

    Args:
        state: Any pytree that holds its state, such as a chain's state or Flax's ``TrainState``.

    Returns:
        ``batch_size`` distinct row numbers, or with ``batch_size=None`` a scalar.
    """
    return jnp.copy(_find(state).indices)  # a copy outlives a donated state


def upcoming_indices(state: Any, num_steps: int) -> np.ndarray:
    """`next_indices` for each of the next ``num_steps`` updates, stacked, for a loader outside `jax.jit`.

    Raises:
        ValueError: Inside a wrapper that holds updates back, where a loader would run ahead of the table.
    """
    for wrapper in _instances(_HOLDING_BACK, state):
        if _instances(ScaleByDynaSagaState, wrapper):
            name = type(wrapper).__name__
            raise ValueError(f"under a {name}, not every step reaches dynasaga; call next_indices at each")
    state = _find(state)
    steps = state.step + jnp.arange(_size("num_steps", num_steps), dtype=jnp.int32)
    return np.asarray(_upcoming(_Batches.decode(np.asarray(state.settings)), state.seed, steps))


@dataclasses.dataclass(frozen=True)
class _Batches:
    """The caller's samples, shuffled and cut into fixed batches as a problem's rows are."""

    num_samples: int
    batch_size: int  # 0 for single samples with no batch axis
    start: int
    sampler: Sampler

    @classmethod
    def plan(cls, num_samples: int, batch_size: int | None, schedule: schedules.Schedule) -> Self:
        if not isinstance(schedule, schedules.Schedule):
            raise ValueError(f"schedule must come from dynajax.schedules, got {schedule!r}")
        num_samples = _size("num_samples", num_samples)
        size = 1 if batch_size is None else min(_size("batch_size", batch_size), num_samples)
        count = -(-num_samples // size)
        start = _START_BATCHES if schedule.start is None else -(-schedule.start // size)
        sampler = Sampler(schedule.table(count, size), count, schedule.visit_new, reshuffle=True)
        return cls(num_samples, 0 if batch_size is None else size, min(start, count), sampler)

    def encode(self) -> np.ndarray:
        sampler = self.sampler
        head = self.num_samples, self.batch_size, self.start, sampler.num_batches, sampler.visit_new
        return np.array([*head, *np.ravel(sampler.table)], np.int32)

    @classmethod
    def decode(cls, settings: np.ndarray) -> Self:
        num_samples, batch_size, start, count, visit_new = settings[:5].tolist()
        runs = tuple(schedules.Run(*run) for run in settings[5:].reshape(-1, 3).tolist())
        return cls(num_samples, batch_size, start, Sampler(runs, count, bool(visit_new), reshuffle=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batch_size,) if self.batch_size else ()

    def samples(self, batch: jax.Array) -> jax.Array:
        return source_of(self._positions(batch) if self.batch_size else batch, self.num_samples)

    def mean(self, batch: jax.Array, values: jax.Array) -> jax.Array:
        """A batch's sum over the average batch's length, so that rows of a short batch weigh the same."""
        if not self.batch_size:
            return values
        if self.num_samples % self.batch_size:
            values = table.where(self._positions(batch) >= batch * self.batch_size, values, 0)
        return values.sum(0) / (self.num_samples / self.sampler.num_batches)

    def _positions(self, batch: jax.Array) -> jax.Array:
        """A last, short batch is filled up with rows of the one before."""
        first = jnp.minimum(batch * self.batch_size, self.num_samples - self.batch_size)
        return first + jnp.arange(self.batch_size, dtype=jnp.int32)


@functools.partial(jax.jit, static_argnums=0)  # or an eager init would compile dozens of operations
def _draw(batches: _Batches, seed: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    batch = batches.sampler.draw(seed, batches.start, step)
    return batch, batches.samples(batch)


@functools.partial(jax.jit, static_argnums=0)
def _upcoming(batches: _Batches, seed: jax.Array, steps: jax.Array) -> jax.Array:
    return jax.vmap(lambda step: _draw(batches, seed, step)[1])(steps)


def _size(name: str, value: Any) -> int:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} must be static; with optax.inject_hyperparams, list it in static_args")
    if not (np.issubdtype(np.asarray(value).dtype, np.integer) and 1 <= value <= _random.MAX_SIZE):
        raise ValueError(f"{name} must be a whole number from 1 to {_random.MAX_SIZE:,}, got {value!r}")
    return int(value)


def _instances(kind: type | tuple[type, ...], tree: Any) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _find(tree: Any) -> ScaleByDynaSagaState:
    states = _instances(ScaleByDynaSagaState, tree)
    if len(states) != 1:
        raise ValueError(f"expected the state of exactly one dynasaga, found {len(states)}")
    # flax.nnx keeps each array in a box, which is a pytree of one leaf.
    step, seed, indices, settings = jax.tree.leaves(
        operator.attrgetter("step", "seed", "indices", "settings")(states[0])
    )
    return states[0]._replace(step=step, seed=seed, indices=indices, settings=settings)


def _empty_table(size: int, params: optax.Params) -> table.Table:
    # A running sum in half precision would lose the small changes that SAGA converges by.
    wide = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), "float32")), params
    )
    return table.empty(size, wide, wide)


def _blank(memory: table.Table, index: jax.Array) -> table.Slot:
    return jax.tree.map(jnp.zeros_like, table.read(memory, index))


def _checked(updates: optax.Updates, memory: table.Table, batch_shape: tuple[int, ...]) -> optax.Updates:
    """The gradients in the table's dtype, if they can be used."""
    if batch_shape and _instances(optax.MaskedNode, updates):
        raise ValueError(
            "under optax.masked or optax.partition, the other leaves would keep their batch axis; "
            "mask the transformations after this one, or pass ordinary gradients of fixed batches"
        )
    if memory.seen.dtype != bool:
        raise ValueError("the gradient table was altered, as by optax.lookahead with reset_state=True")

    def check(path: jax.tree_util.KeyPath, like: jax.Array, gradient: ArrayLike) -> jax.Array:
        if jnp.shape(gradient) != batch_shape + like.shape:
            form = "per-example gradients on axis 0" if batch_shape else "one gradient with no batch axis"
            raise ValueError(
                f"expected {form}: updates{jax.tree_util.keystr(path)} must have shape "
                f"{batch_shape + like.shape}, got {jnp.shape(gradient)}"
            )
        return jnp.asarray(gradient, like.dtype)

    return jax.tree.map_with_path(check, memory.total, updates)


def _finite(gradients: optax.Updates, batch_shape: tuple[int, ...]) -> jax.Array:
    """Which samples' gradients are finite in every leaf."""
    finite = (
        jnp.isfinite(leaf).all(range(len(batch_shape), leaf.ndim)) for leaf in jax.tree.leaves(gradients)
    )
    return functools.reduce(operator.and_, finite, jnp.ones(batch_shape, bool))
