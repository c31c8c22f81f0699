"""The paper's bounds, and the schedules that minimise them.

The bounds model SAGA by two rules. A step on ``m`` rows multiplies the expected gap by ``rho(m)``, and
growing the sample from ``m`` to ``n`` rows adds ``(n - m) / n * H(m)`` to it. They rank schedules; they do
not predict a run. Steps are single rows, and all arithmetic is float64 on the host.

References:
    Daneshmand, Lucchi and Hofmann, "Starting Small - Learning with Adaptive Sample Sizes", ICML 2016.
    Lemmas and equations are numbered as in its appendix, https://arxiv.org/abs/1603.02839.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dynajax import schedules

__all__ = [
    "Constants",
    "best_fixed_size",
    "bound_terms",
    "convergence_rate",
    "initial_error",
    "optimal_schedule",
    "recursive_bound",
    "schedule_bound",
    "statistical_error",
    "steps_per_size",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constants:
    """What the bounds know of a problem.

    Attributes:
        condition_number: ``kappa = L / mu``, at least 1.
        initial_error: ``xi``, the gap before the first step on any sample. See `initial_error`.
        complexity: ``D`` in ``H(n) = D / n``.
        speed: ``c`` in ``rho(m) = 1 - c / m``, at most 1. The paper has 1.
    """

    condition_number: float = 1.0
    initial_error: float = 1.0
    complexity: float = 1.0
    speed: float = 1.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value}")
            # A float32 scalar would round the rate of a large sample to 1.
            object.__setattr__(self, name, float(value))
        _at_least(1, "condition_number", self.condition_number)
        if self.speed > 1:
            raise ValueError(f"speed must be at most 1, got {self.speed}")


def convergence_rate(size: ArrayLike, constants: Constants) -> np.ndarray:
    """The factor by which a step shrinks the gap: ``rho(m) = 1 - c / max(m, kappa)``.

    Args:
        size: The sample size ``m``, or an array of them.
        constants: The problem's constants.

    Example:
        >>> convergence_rate([5, 10, 100], Constants(condition_number=10))
        array([0.9 , 0.9 , 0.99])

    References:
        Lemma 1, and eq. 19 for ``m >= kappa``.
    """
    return 1 - constants.speed / np.maximum(_at_least(1, "size", size), constants.condition_number)


def initial_error(condition_number: float, initial_gap: float) -> float:
    """A bound on the starting error of any sample: ``xi = 4 kappa (R(w0) - R*)``.

    It holds with high probability, where the initial gap is a few times the statistical error or more.

    Args:
        condition_number: ``kappa = L / mu``.
        initial_gap: ``R(w0) - R*``, in expected risk.

    Example:
        >>> initial_error(condition_number=100, initial_gap=0.5)
        200.0

    References:
        Lemma 8.
    """
    _at_least(1, "condition_number", condition_number)
    _at_least(0, "initial_gap", initial_gap)
    return 4 * float(condition_number) * float(initial_gap)


def statistical_error(size: ArrayLike, constants: Constants) -> np.ndarray:
    """The error of the exact fit on a sample: ``H(m) = D / m``.

    Args:
        size: The sample size ``m``, or an array of them.
        constants: The problem's constants.

    Example:
        >>> statistical_error([10, 100], Constants(complexity=5))
        array([0.5 , 0.05])

    References:
        Lemma 11.
    """
    return constants.complexity / _at_least(1, "size", size)


def schedule_bound(
    schedule: schedules.Schedule, num_rows: int, constants: Constants, steps: int | None = None
) -> float:
    """The bound ``A(t)`` on the gap that a schedule leaves on all the rows.

    ``A`` starts at ``xi``. Moving from size ``m`` to size ``n``, for ``t_n`` steps there, makes it
    ``rho(n)^t_n (A + (n - m) / n H(m))``. A run that stops short of ``num_rows`` still pays for the move
    there. Time is linear in the number of sizes, and memory is constant.

    Args:
        schedule: Any schedule. One with no ``start`` starts at ``kappa``, rounded up.
        num_rows: The size of the data set.
        constants: The problem's constants.
        steps: The length of the run; by default, that of the table. Steps past the table use every row.

    Returns:
        The bound.

    Example:
        >>> round(schedule_bound(schedules.linear(), 1000, Constants(condition_number=10)), 6)
        0.000998

    References:
        Eq. 16.
    """
    error, previous = constants.initial_error, 0
    for size, count in _visits(schedule, num_rows, constants, steps):
        error = _rate(size, constants) ** count * (error + _growth(previous or size, size, constants))
        previous = size
    return error


def bound_terms(
    schedule: schedules.Schedule, num_rows: int, constants: Constants, steps: int | None = None
) -> tuple[float, np.ndarray]:
    """`schedule_bound`, split by where the error comes from: ``A = C + sum(B)``.

    With ``P(m)`` the product of ``rho(i)^t_i`` over ``i >= m``, and ``m0`` the first size,
    ``C = xi P(m0)`` and ``B_m = D / (m (m - 1)) P(m)``. Time and memory are linear in ``num_rows``.

    Args:
        schedule: Any schedule, read as in `schedule_bound`.
        num_rows: The size of the data set.
        constants: The problem's constants.
        steps: The length of the run; by default, that of the table.

    Returns:
        ``C``, what is left of the initial error, and the array of ``B_m`` for ``m0 < m <= num_rows``, what
        is left of the error that each later row brings.

    Example:
        >>> bound_terms(schedules.from_table([(2, 1), (4, 1)]), 4, Constants())
        (0.375, array([0.125 , 0.0625]))

    References:
        Lemma 11.
    """
    visited, counts = np.fromiter(_visits(schedule, num_rows, constants, steps), np.dtype((np.int64, 2))).T
    sizes = np.arange(visited[0], num_rows + 1)
    factors = convergence_rate(sizes, constants) ** np.bincount(visited - visited[0], counts)
    left = np.cumprod(factors[::-1])[::-1]
    return float(constants.initial_error * left[0]), _growth(sizes[:-1], sizes[1:], constants) * left[1:]


def recursive_bound(steps: int, num_rows: int, constants: Constants) -> float:
    """The bound ``U(t, n)``: the least `schedule_bound` of any table with ``t`` steps.

    ``U(0, n) = xi``, and ``U(t, n)`` is the lesser of ``rho(n) U(t - 1, n)`` and the minimum over ``m < n``
    of ``U(t, m) + (n - m) / n H(m)``. Time is ``O(t + n)`` if ``c xi >= D``, and ``O(t n)`` otherwise.

    Args:
        steps: The number of steps ``t``.
        num_rows: The sample size ``n``.
        constants: The problem's constants.

    Returns:
        The bound.

    Example:
        >>> round(recursive_bound(2000, 1000, Constants(condition_number=10)), 6)
        0.000997

    References:
        Eq. 17.
    """
    steps, num_rows = _whole(0, "steps", steps), _whole(1, "num_rows", num_rows)
    if steps and constants.speed * constants.initial_error >= constants.complexity:
        return schedule_bound(optimal_schedule(steps, num_rows, constants), num_rows, constants)
    sizes = np.arange(1, num_rows + 1)
    rate, floor = convergence_rate(sizes, constants), statistical_error(sizes, constants)
    error = np.full(num_rows, constants.initial_error)
    for _ in range(steps):
        error *= rate
        # Growing from m to n adds H(m) - H(n), so the best m is a running minimum.
        error[1:] = np.minimum(error[1:], np.minimum.accumulate(error + floor)[:-1] - floor[1:])
    return float(error[-1])


def best_fixed_size(num_rows: int, constants: Constants) -> float:
    """The best single sample size for one pass: the ``m <= n`` that minimises ``D / m + xi exp(-c n / m)``.

    It is ``c n / log(c n xi / D)``, or ``n`` where that logarithm is below ``c``. The objective takes
    ``m >= kappa`` for granted.

    Args:
        num_rows: ``n``, both the size of the data set and the number of steps.
        constants: The problem's constants.

    Returns:
        The size, not rounded.

    Example:
        >>> round(best_fixed_size(1000, Constants()))
        145

    References:
        Lemma 9, which has ``c = 1`` and omits the case ``n xi / D < e``.
    """
    work = constants.speed * _whole(1, "num_rows", num_rows)
    return work / max(math.log(work * constants.initial_error / constants.complexity), constants.speed)


def steps_per_size(size: ArrayLike, constants: Constants) -> np.ndarray:
    """The best real number of steps at a size: ``log((m - 1) / (m + 1)) / log(rho(m))``.

    It tends to ``2 / c``, and is about ``2 - 1 / m`` for ``c = 1``.

    Args:
        size: The sample size ``m``, or an array of them; past the warm-up, so ``kappa + 1`` or more.
        constants: The problem's constants.

    Example:
        >>> steps_per_size([10, 100], Constants()).round(2)
        array([1.9 , 1.99])

    References:
        Lemma 13, eq. 46.
    """
    size = _at_least(constants.condition_number + 1, "size", size)
    return np.log1p(-2 / (size + 1)) / np.log1p(-constants.speed / size)


def optimal_schedule(
    steps: int, num_rows: int, constants: Constants, start: int | None = None
) -> schedules.Schedule:
    """The table of whole steps that minimises `schedule_bound` for a budget.

    It takes about ``(m0 / c) log(xi m0 / D)`` steps at its first size ``m0``, then about ``2 / c`` at each
    later one until the steps or the rows run out. Time is linear in ``steps``.

    Args:
        steps: The budget.
        num_rows: The size of the data set.
        constants: The problem's constants.
        start: The first size ``m0``. The default is ``kappa``, rounded the better way, which no other
            start beats if ``c xi >= D``.

    Returns:
        A schedule whose table has exactly ``steps`` steps.

    Example:
        >>> optimal_schedule(43, 100, Constants(condition_number=10)).table(100)
        (Run(size=10, steps=23, sizes=1), Run(size=11, steps=2, sizes=10))

    References:
        Eq. 17, Lemmas 12 and 13.
    """
    steps, num_rows = _whole(1, "steps", steps), _whole(1, "num_rows", num_rows)
    kappa = constants.condition_number
    starts = {math.floor(kappa), math.ceil(kappa)} if start is None else {_whole(1, "start", start)}
    candidates = [
        schedules.from_table(_runs(_greedy_steps(steps, first, num_rows, constants), first))
        for first in sorted({min(first, num_rows) for first in starts})
    ]
    return min(candidates, key=lambda schedule: schedule_bound(schedule, num_rows, constants))


def _greedy_steps(steps: int, start: int, num_rows: int, constants: Constants) -> Iterator[int]:
    """The steps at each size from ``start`` up, if each step takes the size where it gains most.

    That is optimal: growing leaves ``A + H`` as it is, a step maps it monotonically, and the best size
    only rises as it falls.
    """
    error = constants.initial_error
    for size in range(start, num_rows):
        rate, growth = _rate(size, constants), _growth(size, size + 1, constants)
        # A step gains c error / scale here, and c (error + growth) / (scale + slowdown) one row on.
        scale = max(size, constants.condition_number)
        slowdown = max(size + 1 - scale, 0)
        count = 0
        while count < steps and (error * slowdown > growth * scale or (size == start and not count)):
            error *= rate
            count += 1
        yield count
        if not (steps := steps - count):
            return
        error += growth
    yield steps


def _runs(counts: Iterator[int], size: int) -> Iterator[schedules.Run]:
    for count, group in itertools.groupby(counts):
        yield (run := schedules.Run(size, count, sum(1 for _ in group)))
        size += run.sizes


def _visits(
    schedule: schedules.Schedule, num_rows: int, constants: Constants, steps: int | None
) -> Iterator[tuple[int, int]]:
    """A run as ``(size, steps)`` pairs. Sizes never fall, and the last is ``num_rows``."""
    if not isinstance(schedule, schedules.Schedule):
        raise ValueError(f"schedule must be a Schedule (see from_table), got a {type(schedule).__name__}")
    num_rows = _whole(1, "num_rows", num_rows)
    table = schedule.table(num_rows)
    steps = schedules.total_steps(table) if steps is None else _whole(0, "steps", steps)
    start = schedule.start or math.ceil(constants.condition_number)
    listed = ((max(run.size + i, start), run.steps) for run in table for i in range(run.sizes))
    for size, count in listed:
        if size >= num_rows or not steps:
            break
        yield size, min(count, steps)
        steps = max(steps - count, 0)
    yield num_rows, steps


def _rate(size: int, constants: Constants) -> float:
    """`convergence_rate` for the loops over sizes, where NumPy's overhead would dominate."""
    return 1 - constants.speed / max(size, constants.condition_number)


def _growth(old: int | np.ndarray, new: int | np.ndarray, constants: Constants) -> Any:
    """``(n - m) / n H(m)``: the error that growing from ``m`` to ``n`` rows adds."""
    return (new - old) / new * constants.complexity / old


def _at_least(least: float, name: str, value: ArrayLike) -> np.ndarray:
    array = np.asarray(value, np.float64)
    if not np.all(np.isfinite(array) & (array >= least)):
        raise ValueError(f"{name} must be finite and at least {least}, got {array}")
    return array


def _whole(least: int, name: str, value: int) -> int:
    if _at_least(least, name, value) % 1:
        raise ValueError(f"{name} must be a whole number, got {value}")
    return int(value)
