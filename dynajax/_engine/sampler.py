"""Which batch each step visits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dynajax import _random, schedules


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws from a growing sample of fixed batches, as a function of a seed and the step count.

    Attributes:
        table: The schedule, in batches.
        num_batches: The number of batches in all.
        visit_new: Whether the first step at each size visits the batch that it admits.
        reshuffle: Whether batches take turns, so that no remembered gradient gets old: in order while the
            sample grows, and in a fresh order each pass after that. If not, draws are independent.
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

    def sweep_start(self, step: jax.Array) -> jax.Array:
        """The step at which the current sweep began. Sweeps double in length until the table ends."""
        starts = np.array(
            [self.length >> halvings for halvings in range(self.length.bit_length() + 1)], np.int32
        )
        passes = jnp.maximum(step - self.length, 0) // self.num_batches
        return jnp.where(starts <= step, starts, 0).max() + passes * self.num_batches

    def draw(self, seed: jax.Array, start: ArrayLike, step: jax.Array) -> jax.Array:
        """The batch that a step visits."""
        listed, admits = schedules.locate(self.table, self.num_batches, step)
        size = jnp.maximum(listed, start)
        if self.reshuffle:
            began = self.sweep_start(step)
            shuffled = _random.permute(_random.scramble(seed, began), step - began, self.num_batches)
            first_size, began_admitting = schedules.locate(self.table, self.num_batches, began)
            admitted = listed - first_size + began_admitting.astype(step.dtype) if self.visit_new else 0
            index = jnp.where(step < self.length, (step - began - admitted) % size, shuffled)
        else:
            index = _random.below(seed, step, size)
        if self.visit_new:
            index = jnp.where(admits, listed - 1, index)
        index += self.first(seed)
        return jnp.where(index < self.num_batches, index, index - self.num_batches)
