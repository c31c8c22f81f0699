"""``python -m dynajax``: fit a million rows, and print the gap pass by pass beside plain SAGA's."""

import time

import jax
import numpy as np

import dynajax

_COLUMNS = 20
_PASSES = 6
_OPTIMUM_PASSES = 20
_LEAST_GAP = 1e-10  # below this, a gap shows only how float32 rounded the parameters


def main(num_rows: int = 1_000_000) -> None:
    """Run the demo on JAX's default device."""
    print(f"Logistic regression on {num_rows:,} rows and {_COLUMNS} correlated, unscaled columns")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; compiling...", flush=True)
    (X, y), l2 = _data(num_rows), 1 / num_rows

    def objective(params: dynajax.Params) -> float:
        # In float64 on the host, so that small gaps show.
        coef, intercept = (np.asarray(part, np.float64) for part in params)
        return np.logaddexp(0, -y * (X @ coef + intercept)).mean() + l2 / 2 * coef @ coef

    problem = dynajax.linear_model(X, y, "logistic", l2=l2)
    optimum = objective(dynajax.solve(problem, tol=0, max_passes=_OPTIMUM_PASSES).params)

    def gaps(solver: dynajax.Solver) -> list[str]:
        result = dynajax.solve(problem, solver, tol=0, max_passes=_PASSES, record=objective, record_every=1)
        assert result.history is not None
        return [
            f"<{_LEAST_GAP:.0e}" if gap < _LEAST_GAP else f"{gap:.1e}"
            for gap in result.history.values - optimum
        ]

    rows = enumerate(zip(gaps(dynajax.dynasaga()), gaps(dynajax.saga()), strict=True))
    print("\nGap to the optimum. SAGA is the same solver with every row in its sample from the start.")
    for row in [("pass", "DynaSAGA", "SAGA"), *((index, *pair) for index, pair in rows)]:
        print("{:>4}{:>12}{:>12}".format(*row))

    print()
    for goal, settings in (("statistical accuracy", {"tol": "statistical"}), ("the optimum", {})):
        started = time.perf_counter()
        result = jax.block_until_ready(dynajax.solve(problem, **settings))  # type: ignore[arg-type]
        seconds, status = time.perf_counter() - started, dynajax.Status(int(result.status))
        print(f"To {goal}: {status.name.lower()} after {result.passes:.1f} passes and {seconds:.2f} s")


def _data(num_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Columns that are random walks across each row, in units from 0.1 to 100, and labels of -1 and 1."""
    rng = np.random.default_rng(0)
    causes = rng.standard_normal((num_rows, _COLUMNS), np.float32)
    y = np.sign(causes @ rng.normal(scale=0.5, size=_COLUMNS) + rng.logistic(size=num_rows))
    return causes.cumsum(1) * np.geomspace(0.1, 100, _COLUMNS, dtype=np.float32), y


if __name__ == "__main__":
    main()
