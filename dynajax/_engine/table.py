"""SAGA's memory: the last gradient of each sample, and their running sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

PyTree = Any


class Table(NamedTuple):
    """Remembered gradients, in whatever form is smallest.

    Attributes:
        entries: One slot per sample, along axis 0.
        seen: Which slots hold a gradient.
        filled: How many do.
        total: The sum of those gradients.
        error: What rounding has lost from ``total``, so that it does not drift (Kahan summation).
    """

    entries: PyTree
    seen: jax.Array
    filled: jax.Array
    total: PyTree
    error: PyTree


class Slot(NamedTuple):
    """A part of the table, read ahead.

    XLA copies the whole table in a loop that reads a slot and then writes it. A loop that writes,
    then reads the next step's slot and carries it, works in place.
    """

    place: jax.Array
    entries: PyTree
    seen: jax.Array


def empty(size: int, entry: PyTree, gradient: PyTree) -> Table:
    """A table of ``size`` slots shaped like ``entry``, for gradients shaped like ``gradient``."""
    return Table(
        entries=jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), entry),
        seen=jnp.zeros(size, bool),
        filled=jnp.zeros((), jnp.int32),
        total=jax.tree.map(jnp.zeros_like, gradient),
        error=jax.tree.map(jnp.zeros_like, gradient),
    )


def forget(table: Table, condition: jax.Array) -> Table:
    """Empty the table if the condition holds, without touching its entries."""
    kept = jax.tree.map(lambda leaf: jnp.where(condition, jnp.zeros_like(leaf), leaf), table[1:])
    return Table(table.entries, *kept)


def mean(table: Table) -> PyTree:
    """The mean gradient of the samples seen so far."""
    return jax.tree.map(lambda total: total / jnp.maximum(table.filled, 1).astype(total.dtype), table.total)


def read(table: Table, index: jax.Array) -> Slot:
    """The slot at an index, or the slots at several."""
    entries, seen = jax.tree.map(
        lambda leaf: leaf.at[index].get(mode="clip", wrap_negative_indices=False), (table.entries, table.seen)
    )
    return Slot(index, jax.tree.map(lambda leaf: where(seen, leaf, 0), entries), seen)


def visit(
    table: Table,
    slot: Slot,
    entries: PyTree,
    spread: Callable[[PyTree], PyTree],
    counted: Any = True,
    *,
    compensated: bool = True,
) -> tuple[PyTree, Table]:
    """Store new entries, and estimate the gradient.

    A first visit gives the plain gradient. A later one gives SAGA's estimate: the new gradient, less
    the remembered one, plus the mean over the samples seen so far.

    Args:
        table: The table.
        slot: Its slots at distinct indices.
        entries: What to store there.
        spread: The linear map from entries to the sum of the gradients that they stand for.
        counted: Which of the slots to use. The others keep what they hold.
        compensated: Whether to keep track of ``error``, which takes three more sweeps over the gradient.

    Returns:
        The sum of the slots' estimates, and the new table.
    """
    counted = jnp.broadcast_to(counted, slot.seen.shape)
    entries = jax.tree.map(lambda new, old: where(counted, new, old), entries, slot.entries)
    change = spread(jax.tree.map(jnp.subtract, entries, slot.entries))
    revisits = jnp.sum(slot.seen & counted)
    estimate = jax.tree.map(lambda new, old: new + revisits.astype(old.dtype) * old, change, mean(table))

    owed = jax.tree.map(jnp.add, change, table.error) if compensated else change
    total, error = jax.tree.map(jnp.add, table.total, owed), table.error
    if compensated:
        error = jax.tree.map(lambda owed, new, old: owed - (new - old), owed, total, table.total)
    entries, seen = jax.tree.map(
        lambda leaf, new: _write(leaf, slot.place, new, counted),
        (table.entries, table.seen),
        (entries, slot.seen | counted),
    )
    filled = table.filled + jnp.sum(~slot.seen & counted, dtype=jnp.int32)
    return estimate, Table(entries, seen, filled, total, error)


def where(mask: jax.Array, chosen: jax.Array, other: Any) -> jax.Array:
    """`jnp.where` with one mask value for each slot."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (chosen.ndim - mask.ndim)), chosen, other)


def _write(leaf: jax.Array, index: jax.Array, new: jax.Array, counted: jax.Array) -> jax.Array:
    if index.ndim == 0:
        return jax.lax.dynamic_update_index_in_dim(leaf, new, index, 0, allow_negative_indices=False)
    return leaf.at[jnp.where(counted, index, len(leaf))].set(new, mode="drop")
