"""Schedules: how many steps to take at each sample size.

A schedule is a static step-count table, run-length coded so that it stays small for any number of
rows. Sizes and steps are stated in rows; a solver with batches of ``b`` rows divides both by ``b``.
When the table ends, the sample is the whole data set.
"""

import abc
import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

__all__ = ["Run", "Schedule", "alternating", "constant", "doubling", "from_table", "linear"]


class Run(NamedTuple):
    """``steps`` steps at each of the sizes ``size, size + 1, ..., size + sizes - 1``."""

    size: int
    steps: int
    sizes: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule(abc.ABC):
    """A rule that gives the step-count table for a data set.

    Attributes:
        start: The sample never has fewer rows than this. With ``None`` the solver chooses.
        visit_new: Whether the first step at each size uses the row that the size admits.
    """

    start: int | None = None
    visit_new: bool = False

    def __post_init__(self) -> None:
        if self.start is not None:
            object.__setattr__(self, "start", _whole("start", self.start))

    @abc.abstractmethod
    def table(self, num_batches: int, batch_size: int = 1) -> tuple[Run, ...]:
        """The table in units of batches, before ``start`` is applied."""


def linear(start: int | None = None, steps_per_row: int = 2) -> Schedule:
    """The paper's LINEAR: admit a row every ``steps_per_row`` steps, and draw uniformly."""
    return _Linear(steps_per_row, start=start)


def alternating(start: int | None = None, steps_per_row: int = 2) -> Schedule:
    """The paper's ALTERNATING: like `linear`, but the step that admits a row uses it."""
    return _Linear(steps_per_row, start=start, visit_new=True)


def doubling(start: int | None = None) -> Schedule:
    """Double the sample each time, and take as many steps as it has rows."""
    return _Doubling(start=start)


def constant() -> Schedule:
    """Use every row from the first step: plain SAGA."""
    return _Table(())


def from_table(table: Iterable[tuple[int, ...]], visit_new: bool = False) -> Schedule:
    """A schedule of your own.

    Args:
        table: ``(size, steps)`` pairs or `Run` triples, with growing sizes. Sizes past the number
            of rows are clipped.
        visit_new: Whether the first step at each size uses that size's last row.

    Example:
        >>> from_table([(100, 200), (101, 2), (102, 2)]).table(1000)
        (Run(size=100, steps=200, sizes=1), Run(size=101, steps=2, sizes=2))
    """
    runs, reached = [], 0
    for entry in table:
        if not isinstance(entry, Iterable) or len(entry := tuple(entry)) not in (2, 3):
            raise ValueError(f"table needs (size, steps) pairs or Run triples, got {entry!r}")
        size, steps, sizes = Run(*entry)
        run = Run(
            _whole("table sizes must grow, so the next", size, least=reached + 1),
            _whole("table steps", steps, least=0),
            _whole("table run lengths", sizes),
        )
        runs.append(run)
        reached = run.size + run.sizes - 1
    return _Table(_merged(runs), start=1, visit_new=visit_new)


def total_steps(table: tuple[Run, ...]) -> int:
    """The number of steps in a table."""
    return sum(run.steps * run.sizes for run in table)


def locate(table: tuple[Run, ...], num_batches: int, step: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The sample size at a step, counted from 0, and whether that step is the first at its size."""
    step = jnp.asarray(step, jnp.int32)
    if not table:
        return jnp.full_like(step, num_batches), jnp.zeros_like(step, bool)
    size, steps, sizes = np.array(table, np.int32).T
    begin = np.cumsum(steps * sizes, dtype=np.int32) - steps * sizes
    runs = np.stack([size, steps, begin])
    # With one run the lookup folds away, which matters at batch size 1.
    first, each, since = runs[:, 0] if len(table) == 1 else jnp.asarray(runs)[:, _run_at(begin, step)]
    grown, repeats = jax.lax.div(step - since, each), jax.lax.rem(step - since, each)
    listed = (step < total_steps(table)) & (first + grown <= num_batches)
    return jnp.where(listed, first + grown, num_batches), listed & (repeats == 0)


def _whole(name: str, value: Any, least: int = 1) -> int:
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "iuf" or not least <= number < np.inf or number % 1:
        raise ValueError(f"{name} must be a whole number >= {least}, got {value!r}")
    return int(number)


def _merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    """The same table, without empty runs and with equal neighbours joined."""
    table: list[Run] = []
    for run in runs:
        if table and run.size == table[-1].size + table[-1].sizes and run.steps == table[-1].steps:
            table[-1] = table[-1]._replace(sizes=table[-1].sizes + run.sizes)
        elif run.steps:
            table.append(run)
    return tuple(table)


def _run_at(begin: np.ndarray, step: jax.Array) -> jax.Array:
    return jnp.searchsorted(begin, step, side="right", method="scan_unrolled") - 1


@dataclasses.dataclass(frozen=True)
class _Linear(Schedule):
    steps_per_row: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "steps_per_row", _whole("steps_per_row", self.steps_per_row))

    def table(self, num_batches: int, batch_size: int = 1) -> tuple[Run, ...]:
        return (Run(1, self.steps_per_row, num_batches),)


@dataclasses.dataclass(frozen=True)
class _Doubling(Schedule):
    def table(self, num_batches: int, batch_size: int = 1) -> tuple[Run, ...]:
        sizes = {-(-num_batches >> halvings) for halvings in range(num_batches.bit_length() + 1)}
        return tuple(Run(size, size) for size in sorted(sizes))


@dataclasses.dataclass(frozen=True)
class _Table(Schedule):
    runs: tuple[Run, ...]

    def table(self, num_batches: int, batch_size: int = 1) -> tuple[Run, ...]:
        counts: collections.Counter[tuple[int, int]] = collections.Counter()
        left = batch_size // 2  # row steps not yet taken; they carry over, so the total is only rounded once
        for size, steps, sizes in self.runs:
            while sizes:
                # A run falls into at most three parts: the rest of a batch, whole batches, and a remainder.
                before, within = divmod(size - 1, batch_size)
                batches = 1 if within else max(sizes // batch_size, 1)
                rows = min(sizes, batches * batch_size - within)
                taken, left = divmod(left + steps * rows, batch_size)
                counts[before + 1, batches] += taken // batches
                size, sizes = size + rows, sizes - rows
        return _merged(Run(size, steps, sizes) for (size, sizes), steps in counts.items())
