"""Time each way to call dynajax, and each shape of data, on logistic regression.

python benchmarks/interfaces.py [interfaces] [shapes] [ingredients]
"""

import dataclasses
import sys

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import first_and_later, print_head, print_row, timed

import dynajax
from dynajax.sklearn import DynaSAGAClassifier

SHAPES = [(10**3, 10), (10**5, 10), (10**7, 10), (10**5, 300), (20_000, 2000), (4000, 10_000)]


def example_loss(params, example):
    z = example[0] @ params[0] + params[1]
    return jax.nn.softplus(z) - example[1] * z


def interfaces(rows=500_000, columns=50):
    data, solver, key = datasets.logistic(rows, columns), dynajax.dynasaga(), jax.random.key(0)
    X, y, l2 = jnp.asarray(data.X), jnp.asarray(data.y), data.l2
    zeros, ridges = (jnp.zeros(columns), jnp.zeros(())), np.geomspace(1e-2, l2, 20)

    @jax.jit
    def own_scan(problem):
        steps = 2 * solver.plan(problem).num_batches + 4
        return jax.lax.scan(
            lambda state, _: solver.step(problem, state), solver.init(problem, key), length=steps
        )[0].params

    @jax.jit
    def with_optax(X, y):
        optimizer = dynajax.optax.dynasaga(rows, 4.0, batch_size=250)

        def step(_, carry):
            params, state = carry
            batch = dynajax.optax.next_indices(state)
            gradients = jax.vmap(jax.grad(example_loss), (None, 0))(params, (X[batch], y[batch]))
            updates, state = optimizer.update(gradients, state)
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(0, 4 * rows // 250, step, (zeros, optimizer.init(zeros)))[0]

    def fit(X, y, l2):
        return dynajax.solve(dynajax.linear_model(X, y, "logistic", l2=l2)).params

    def estimator():
        model = DynaSAGAClassifier().fit(data.X, data.y)
        return model.coef_[0], model.intercept_[0]

    def last(params):
        return jax.tree.map(lambda leaf: leaf[-1], params)

    compiled, mapped = jax.jit(fit), jax.jit(jax.vmap(fit, (None, None, 0)))
    calls = {
        "`solve`": lambda: fit(data.X, data.y, l2),
        "`solve` under `jit`": lambda: compiled(X, y, l2),
        "a scan over `step`": lambda: own_scan(data.problem()),
        "`finite_sum`": lambda: (
            dynajax.solve(dynajax.finite_sum(example_loss, zeros, (X, y), (l2, 0.0))).params
        ),
        "`DynaSAGAClassifier`": estimator,
        "optax, four passes": lambda: with_optax(X, y),
        "20 penalties, one by one": lambda: [fit(data.X, data.y, ridge) for ridge in ridges][-1],
        "20 penalties, `path`": lambda: last(dynajax.path(data.problem(), l2=ridges).params),
        "20 penalties, `vmap`": lambda: last(mapped(X, y, ridges)),
    }
    print_head(f"{rows:,} x {columns}", "first call, s", "later, s", "gap")
    for name, call in calls.items():
        jax.clear_caches()
        first, later, params = first_and_later(call)
        print_row(name, f"{first:.1f}", f"{later:.3f}", f"{data.objective(*params) - data.optimum:.0e}")


def shapes(sizes=SHAPES):
    print_head("rows x columns", "dtype", "first call, s", "statistical, s", "passes", "optimum, s", "passes")
    for rows, columns in sizes:
        data = datasets.logistic(rows, columns)
        for dtype in ("float32", "float64"):
            jax.config.update("jax_enable_x64", dtype == "float64")
            typed = dataclasses.replace(data, X=data.X.astype(dtype))
            first, precise, exact = first_and_later(lambda typed=typed: dynajax.solve(typed.problem()), 1)
            quick, rough = timed(lambda typed=typed: dynajax.solve(typed.problem(), tol="statistical"))
            cells = (
                f"{first:.1f}",
                f"{quick:.3g}",
                f"{rough.passes:.3g}",
                f"{precise:.3g}",
                f"{exact.passes:.3g}",
            )
            print_row(f"{rows:,} x {columns:,}", dtype, *cells)
    jax.config.update("jax_enable_x64", False)


def ingredients(rows=500_000, columns=50):
    data = datasets.logistic(rows, columns)
    problem = data.problem()
    solvers = {
        "the default": dynajax.dynasaga(),
        "no growing sample": dynajax.saga(),
        "no preconditioner": dynajax.dynasaga(precondition=False),
        "neither it nor batches (the paper's method)": dynajax.paper.dynasaga(),
    }
    print_head("two passes", "seconds", "gap / statistical accuracy")
    for name, solver in solvers.items():
        _, seconds, result = first_and_later(
            lambda solver=solver: dynajax.solve(problem, solver, tol=0, max_passes=2)
        )
        print_row(
            name,
            f"{seconds:.3f}",
            f"{(data.objective(*result.params) - data.optimum) / data.statistical:.2g}",
        )

    few, many = (
        first_and_later(lambda passes=passes: dynajax.solve(problem, tol=0, max_passes=passes))[1]
        for passes in (4, 24)
    )
    read = first_and_later(jnp.asarray(data.X).sum, 9)[1]
    late, plain = (data.X.nbytes / seconds / 1e9 for seconds in ((many - few) / 20, read))
    print(f"\nA late pass reads {late:.1f} GB/s, and a plain sum of X {plain:.1f} GB/s.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (interfaces, shapes, ingredients)}
    for name in sys.argv[1:] or parts:
        parts[name]()
