"""The static sizes of a run, which follow from the problem's shape and the solver's settings."""

import dataclasses
import math
from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from dynajax import _random, schedules
from dynajax._engine.sampler import Sampler
from dynajax._problems.base import Problem
from dynajax._problems.sparse import DENSE_ADVANTAGE

_MAX_MATRIX = 1025  # the side of any matrix that is factorised: 1,024 columns and an intercept
_LOW_RANK = _HEAD = 64
_SAMPLE_ROWS = 4096
_SAMPLE_ROWS_PER_COLUMN = 8
_CHECK_ROWS_PER_WEIGHT = 4
_SURVEY_PARTS, _LEAST_SURVEY = 16, 1024
_START_BATCHES = 8
_LEAST_BATCHES = 64  # fewer would not keep up with the growing sample
_EXACT_REFRESH, _ROUGH_REFRESH, _MOST_REFRESH = 4, 8, 32  # the most for an exact metric; the range for others
_LEAST_MEMORY, _EXACT_MEMORY, _MOST_MEMORY = 3, 10, 40
# Costs, in multiplications within a matrix product.
_READ = 16  # of a number from memory
_REVIEW = 2**24
_NEGLIGIBLE = 2**29
_STEP_SWEEPS = 40  # over the weights, by one step


@dataclasses.dataclass(frozen=True)
class _Platform:
    batches: int  # to aim for; more batches follow the sample more closely, but each step has a price
    least_batch: int  # rows
    least_step: int  # numbers, whose products cost about as much as launching a step
    tile: int  # numbers to read at a time: a cache's worth on a CPU, enough to fill an accelerator
    scan: int  # steps between two looks at the step count, each of which stalls an accelerator


PLATFORMS = {
    "cpu": _Platform(batches=128, least_batch=256, least_step=2**16, tile=2**19, scan=1),
    "gpu": _Platform(batches=96, least_batch=256, least_step=0, tile=2**27, scan=8),
}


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


@dataclasses.dataclass(frozen=True)
class Plan:
    """Static sizes.

    Attributes:
        sampler: The schedule over batches.
        batch_size: Rows per step.
        start: The fewest batches in the sample.
        stage_ends: The steps within the schedule after which the run is reviewed.
        scan_length: Steps per scan.
        tile: Rows to read at a time in a full pass.
        survey_tile: Rows to score at a time, few enough that most are scored in a late metric.
        rank: The number of the metric's eigenvectors.
        core_rank: The number of them that its core spans.
        exact_metric: Whether the metric is the sample's Hessian and not a stand-in for it.
        sample_rows: The size of the sample that the metric is fitted to.
        check_rows: The size of the sample that a certificate rests on.
        memory: The quasi-Newton steps to remember.
        refresh_every: Full-batch steps between two fits of the metric.
    """

    sampler: Sampler
    batch_size: int
    start: int
    stage_ends: tuple[int, ...]
    scan_length: int
    tile: int
    survey_tile: int
    rank: int
    core_rank: int
    exact_metric: bool
    sample_rows: int
    check_rows: int
    memory: int
    refresh_every: int

    @property
    def num_batches(self) -> int:
        return self.sampler.num_batches

    @property
    def has_head(self) -> bool:
        """Whether the metric is the diagonal with a core, which is close enough to estimate a gap by."""
        return self.rank == 0 and self.core_rank > 0

    @property
    def few_batches(self) -> bool:
        """Whether the table is too coarse for a second pass of stochastic steps to pay."""
        return self.num_batches < _START_BATCHES

    def passes(self, work: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Work in passes, exact where they are whole."""
        whole, rest = (part.astype(dtype) for part in divmod(work, self.num_batches))
        return whole + rest / self.num_batches


def make(
    problem: Problem,
    schedule: schedules.Schedule,
    batch_size: int | None,
    reshuffle: bool,
    platform: str | None,
) -> Plan:
    """Choose every static size."""
    device = PLATFORMS[platform or ("cpu" if jax.default_backend() == "cpu" else "gpu")]
    num_rows = problem.num_rows // (1 if problem.shards is None else problem.shards.size)
    columns, size = len(problem.initial), problem.initial.size
    outputs, row_work = size // columns, problem.row_size * (DENSE_ADVANTAGE if problem.sparse else 1)
    pass_work = num_rows * row_work * (_READ + outputs)

    def sample(rows: int) -> int:
        return num_rows if 2 * max(rows, _SAMPLE_ROWS) >= num_rows else max(rows, _SAMPLE_ROWS)

    # Softmax gets its true Hessian over as many directions as a few passes would pay for.
    affordable = max(4 * pass_work, _NEGLIGIBLE) // sample(_SAMPLE_ROWS_PER_COLUMN * min(size, _MAX_MATRIX))
    joint_rank = min(_MAX_MATRIX, math.isqrt(affordable)) // outputs
    exact_metric = size <= _MAX_MATRIX and (outputs == 1 or columns <= joint_rank)
    rank = size if exact_metric else columns if columns <= _MAX_MATRIX else 0 if problem.sparse else _LOW_RANK
    core_rank = min(rank, joint_rank) if problem.smooth and outputs > 1 and not exact_metric else 0
    if rank == 0 and problem.smooth:
        core_rank = _HEAD
    sample_rows = sample(_SAMPLE_ROWS_PER_COLUMN * (rank or columns))
    refresh_work = sample_rows * (
        max(rank * max(rank, problem.row_size), _READ * row_work) + (min(rank, core_rank) * outputs) ** 2
    )
    refresh_every = math.ceil((refresh_work + _READ * max(columns, rank) * rank**2) / (pass_work + _REVIEW))

    # A step's work on the weights should not outweigh its work on the rows.
    least = max(device.least_batch, math.ceil(columns * max(rank, _STEP_SWEEPS) / row_work))
    tile = _even(
        num_rows, max(8 * least if rank == 0 else least, device.tile // (problem.row_size + outputs))
    )
    automatic = batch_size is None
    least = max(least, min(device.least_step // row_work, num_rows // _LEAST_BATCHES))
    batch_size = min(
        num_rows, batch_size or _even(num_rows, max(least, min(num_rows // device.batches, 2 * tile)))
    )
    num_batches = -(-num_rows // batch_size)
    start_rows = _START_BATCHES * max(batch_size, least) if schedule.start is None else schedule.start
    start = min(num_batches, -(-start_rows // batch_size))
    if schedule.start is None and rank == 0 and automatic:
        start = min(start, -(-num_batches // 4))  # a step's work on the weights allows only few batches
    if schedule.start is None and start == num_batches and automatic:
        schedule = schedules.constant()  # nothing is left to grow
    sampler = Sampler(schedule.table(num_batches, batch_size), num_batches, schedule.visit_new, reshuffle)
    if sampler.length > _random.MAX_SIZE:
        raise ValueError(f"the schedule has more than {_random.MAX_SIZE:,} steps; use a larger batch_size")

    affordable_memory = min(_MOST_MEMORY, max(_LEAST_MEMORY, (pass_work + _REVIEW) // (8 * _READ * size)))
    return Plan(
        sampler=sampler,
        batch_size=batch_size,
        start=start,
        stage_ends=_stage_ends(
            sampler,
            max(start, least // batch_size),
            device.scan,
            2 if exact_metric else 4,
        ),
        scan_length=device.scan if num_batches >= device.scan else 1,
        tile=tile,
        survey_tile=min(tile, _even(num_rows, max(_LEAST_SURVEY, num_rows // _SURVEY_PARTS))),
        rank=rank,
        core_rank=core_rank,
        exact_metric=exact_metric,
        sample_rows=sample_rows,
        check_rows=sample(max(sample_rows, _CHECK_ROWS_PER_WEIGHT * size)),
        memory=_EXACT_MEMORY if exact_metric else affordable_memory,
        refresh_every=min(refresh_every, _EXACT_REFRESH)
        if exact_metric
        else min(max(refresh_every, _ROUGH_REFRESH), _MOST_REFRESH),
    )


def _even(num_rows: int, size: int) -> int:
    """The size, at least the one given, that cuts the rows into nearly equal parts."""
    return -(-num_rows // max(1, num_rows // size))


def _stage_ends(sampler: Sampler, start: int, scan: int, growth: int) -> tuple[int, ...]:
    """Stages grow by a factor, from the warm-up on, and end on a whole scan."""
    ends, end = {0, sampler.length}, sampler.length // growth
    while end >= 2 * start:
        ends.add(end // scan * scan)
        end //= growth
    return tuple(sorted(ends))
