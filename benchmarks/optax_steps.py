"""Compare dynajax.optax.dynasaga with optax.sgd and optax.adam on logistic regression.

    python benchmarks/optax_steps.py FILE

FILE is a LIBSVM file with two classes and few columns, such as ijcnn1. The penalty is l2 = 1/n. A gap is
the median over the keys, at the grid's best constant learning rate for that budget. SGD and Adam take the
ordinary gradient of a batch, whose rows are shuffled afresh for each pass, outside the timed loop. A step's
time is process CPU time in a compiled loop, gradient included, and the least of several runs.
"""

import argparse
import functools
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import libsvm
import numpy as np
import optax
from sklearn.linear_model import LogisticRegression

import dynajax

RATES = 2.0 ** np.arange(-12, 6)
PASSES = (2, 10)
KEYS = 3
TIMED_STEPS = 20_000
REPEATS = 7
METHODS = ("optax.sgd", "optax.adam", "dynasaga, per-example gradients", "dynasaga, fixed batches")


def objective(weights: jax.Array, X: jax.Array, y: jax.Array, l2: float) -> jax.Array:
    """The mean loss of a row or a batch, plus the penalty. The last weight is the intercept."""
    margins = y * (X @ weights[:-1] + weights[-1])
    return jax.nn.softplus(-margins).mean() + l2 / 2 * jnp.sum(weights[:-1] ** 2)


def exact_objective(weights: np.ndarray, X: np.ndarray, y: np.ndarray) -> float:
    """The objective in float64; infinite for a run that diverged."""
    weights = np.asarray(weights, float)
    if not np.isfinite(weights).all():
        return np.inf
    losses = np.logaddexp(0, -y * (X @ weights[:-1] + weights[-1]))
    return losses.mean() + np.sum(weights[:-1] ** 2) / (2 * len(y))


def prepare(method: str, X: np.ndarray, y: np.ndarray, batch_size: int) -> tuple[Callable, Callable]:
    """Compiled functions ``init(seed)`` and ``run(state, rate, order)``; the latter takes a step per row."""
    num_rows, ours, fixed = len(y), method.startswith("dynasaga"), method.endswith("fixed batches")
    gradient = jax.grad(functools.partial(objective, l2=1 / num_rows))
    if fixed:
        X, y = X.reshape(-1, batch_size, X.shape[1]), y.reshape(-1, batch_size)
    elif ours:
        gradient = jax.vmap(gradient, (None, 0, 0))

    def optimizer(rate: float, seed: int = 0) -> optax.GradientTransformation:
        if ours:
            return dynajax.optax.dynasaga(
                len(y), rate, None if fixed else batch_size, key=jax.random.key(seed)
            )
        return getattr(optax, method.removeprefix("optax."))(rate)

    def init(seed: int) -> tuple:
        weights = jnp.zeros(X.shape[-1] + 1, jnp.float32)
        return weights, optimizer(1.0, seed).init(weights)

    def run(X: jax.Array, y: jax.Array, carry: tuple, rate: float, order: jax.Array) -> tuple:
        def step(carry: tuple, rows: jax.Array) -> tuple[tuple, None]:
            weights, state = carry
            rows = dynajax.optax.next_indices(state) if ours else rows
            updates, state = optimizer(rate).update(gradient(weights, X[rows], y[rows]), state)
            return (optax.apply_updates(weights, updates), state), None

        return jax.lax.scan(step, carry, order)[0]

    return jax.jit(init), functools.partial(jax.jit(run), jnp.asarray(X), jnp.asarray(y))


def shuffles(num_rows: int, batch_size: int, passes: int, seed: int) -> np.ndarray:
    """The rows of each step of each pass."""
    rng = np.random.default_rng(seed)
    return np.int32([rng.permutation(num_rows) for _ in range(passes)]).reshape(passes, -1, batch_size)


def compare_gaps(X: np.ndarray, y: np.ndarray, batch_size: int) -> None:
    wide = X.astype(float)
    exact = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(wide, y)
    optimum = exact_objective(np.append(exact.coef_, exact.intercept_), wide, y)
    orders = [shuffles(len(y), batch_size, max(PASSES), seed) for seed in range(KEYS)]
    print("| optimiser |", *(f"gap after {passes} passes (rate) |" for passes in PASSES))
    print("|---" * (1 + len(PASSES)) + "|")
    for method in METHODS:
        init, run = prepare(method, X, y, batch_size)
        gaps = np.empty((len(RATES), KEYS, len(PASSES)))
        for place, seed in np.ndindex(len(RATES), KEYS):
            carry = init(seed)
            for passes, order in enumerate(orders[seed], 1):
                carry = run(carry, RATES[place], order)
                if passes in PASSES:
                    gaps[place, seed, PASSES.index(passes)] = exact_objective(carry[0], wide, y) - optimum
        cells = (f"{gap.min():.1e} ({RATES[gap.argmin()]:.3g}) |" for gap in np.median(gaps, 1).T)
        print(f"| {method} |", *cells, flush=True)


def microseconds(method: str, X: np.ndarray, y: np.ndarray, batch_size: int) -> float:
    """The time of a step once the sample has stopped growing."""
    init, run = prepare(method, X, y, batch_size)
    passes = -(-TIMED_STEPS * batch_size // len(y))
    order = jnp.asarray(shuffles(len(y), batch_size, passes, 0).reshape(-1, batch_size))
    carry = jax.block_until_ready(run(run(init(0), 0.01, order), 0.01, order))
    timer = timeit.Timer(lambda: jax.block_until_ready(run(carry, 0.01, order)), timer=time.process_time)
    return 1e6 * min(timer.repeat(REPEATS, 1)) / len(order)


def compare_times(X: np.ndarray, y: np.ndarray, batch_size: int) -> None:
    """On a part of the rows, on all of them, and on copies of them."""
    sizes = (max(1, len(y) // batch_size // 16) * batch_size, len(y), 16 * len(y))
    print("| optimiser |", *(f"us a step, {size:,} rows |" for size in sizes))
    print("|---" * (1 + len(sizes)) + "|")
    for method in METHODS:
        times = (
            microseconds(method, np.resize(X, (size, X.shape[1])), np.resize(y, size), batch_size)
            for size in sizes
        )
        print(f"| {method} |", *(f"{value:.1f} |" for value in times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    X, y = libsvm.load(arguments.file.parent, arguments.file.name)
    if len(np.unique(y)) != 2:
        parser.error("the file must have two classes")
    batch_size = arguments.batch_size
    if not 0 < batch_size <= len(y):
        parser.error(f"--batch-size must lie between 1 and {len(y)}")
    # Whole batches of shuffled rows, so that every method has the same objective.
    rows = np.random.default_rng(0).permutation(len(y))[: len(y) // batch_size * batch_size]
    X, y = X[rows].toarray(), np.where(y[rows] == y.max(), 1, -1).astype(np.float32)
    print(f"{len(y):,} rows, {X.shape[1]} columns, batches of {batch_size}\n")
    compare_gaps(X, y, batch_size)
    print()
    compare_times(X, y, batch_size)


if __name__ == "__main__":
    main()
