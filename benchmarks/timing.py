"""How the benchmarks measure time."""

import time

import jax
import numpy as np


def timed(function, *args, **options):
    """The seconds until a call's arrays are ready, and its value."""
    start = time.perf_counter()
    value = jax.block_until_ready(function(*args, **options))
    return time.perf_counter() - start, value


def first_and_later(function, repeats=3):
    """The seconds of a first call, the median of later ones, and the last value."""
    (first, _), *later = (timed(function) for _ in range(repeats + 1))
    return first, np.median([seconds for seconds, _ in later]), later[-1][1]


def print_row(*cells):
    """One row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
