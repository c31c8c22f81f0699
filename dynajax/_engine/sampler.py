"""Which batch each step visits."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dynajax import _random, schedules


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws from a growing sample of fixed batches, as a function of a seed and the step count.

    Attributes:
        table: The schedule, in batches.
        num_batches: The number of batches in all.
        visit_new: Whether the first step at each size visits the batch that it admits.
        reshuffle: Whether each pass after the table visits every batch once, in a fresh order.
    """

    table: tuple[schedules.Run, ...]
    num_batches: int
    visit_new: bool
    reshuffle: bool

    @property
    def length(self) -> int:
        """The number of steps in the table."""
        return schedules.total_steps(self.table)

    def first(self, seed: jax.Array) -> jax.Array:
        """The batch at which the sample begins. It runs on from there, and wraps around."""
        return _random.below(~seed, 0, self.num_batches)

    def size(self, start: ArrayLike, step: ArrayLike) -> jax.Array:
        """The number of batches in the sample, which is at least ``start``."""
        return jnp.maximum(schedules.locate(self.table, self.num_batches, step)[0], start)

    def draw(self, seed: jax.Array, start: ArrayLike, step: jax.Array) -> jax.Array:
        """The batch that a step visits."""
        index = _random.below(seed, step, self.size(start, step))
        if self.visit_new:
            listed, admits = schedules.locate(self.table, self.num_batches, step)
            index = jnp.where(admits, listed - 1, index)
        if self.reshuffle:
            turn, place = jnp.divmod(step - self.length, self.num_batches)
            shuffled = _random.permute(_random.scramble(seed, turn), place, self.num_batches)
            index = jnp.where(turn < 0, index, shuffled)
        index += self.first(seed)
        return jnp.where(index < self.num_batches, index, index - self.num_batches)
