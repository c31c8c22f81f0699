"""Draw recorded runs. This module needs matplotlib, so import it by name: ``from dynajax import plot``."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from dynajax._solve import History

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("dynajax.plot needs matplotlib: pip install 'dynajax[plot]'") from error

__all__ = ["gaps"]


def gaps(
    runs: Mapping[str, History | None],
    optimum: float = 0.0,
    *,
    seconds: Mapping[str, ArrayLike] | None = None,
    base: float = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw each run's gap to the optimum on a log axis, against passes or seconds.

    Args:
        runs: A label and a ``result.history`` for each line, where ``record`` returned one number. Runs
            stacked by `jax.vmap` are drawn as their mean.
        optimum: What to subtract from the recorded values. Gaps of zero or less are left out.
        seconds: For each label, the time at each record, or the whole run's time, which is then spread
            in proportion to the passes.
        base: The base of the log axis.
        ax: The axes to draw on; those of a new figure unless given.

    Returns:
        The axes.
    """
    if seconds is not None and (missing := [label for label in runs if label not in seconds]):
        raise ValueError(f"seconds has no entry for {missing}")
    curves = {label: _mean_run(label, history) for label, history in runs.items()}
    ax = pyplot.subplots(layout="constrained")[1] if ax is None else ax
    for label, (work, values) in curves.items():
        if seconds is not None:
            times = np.asarray(seconds[label])
            work = times if times.ndim else times * work / (work[-1] or 1)
        gap = values - float(optimum)
        ax.plot(work, np.where(gap > 0, gap, np.nan), label=label)
    ax.set_yscale("log", base=base)
    ax.set(xlabel="passes" if seconds is None else "seconds", ylabel="gap to the optimum")
    ax.grid(alpha=0.3)
    ax.legend()
    return ax


def _mean_run(label: str, history: History | None) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(history, History):
        raise ValueError(f"run {label!r} must be the result.history of a call of solve with record=")
    if getattr(history.values, "shape", None) != np.shape(history.passes):
        raise ValueError(f"run {label!r} must have recorded one number at a time")
    both = np.array([history.passes, history.values], np.float64)
    passes, values = both.reshape(2, -1, both.shape[-1]).mean(1)
    return passes, values
