"""The optax transformations, against a NumPy SAGA, the solver, and optax's and Flax's own machinery."""

import doctest
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as orbax
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState

import dynajax
from dynajax import schedules
from dynajax._problems.base import source_of
from dynajax.optax import dynasaga, next_indices, scale_by_dynasaga, scale_by_saga, upcoming_indices

N, L2 = 60, 0.1
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 3)).astype(np.float32)
Y = (X @ [1, -2, 0.5] + 1 + _rng.normal(size=N)).astype(np.float32)
DESIGN = np.column_stack([np.ones(N), X])
OPTIMUM = np.linalg.lstsq(DESIGN, Y)[0]
PARAMS = {"b": np.float32(0), "w": np.zeros(3, np.float32)}

# Compilation is nearly all of this file's time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def flat(params):
    return np.concatenate([np.asarray(params["b"])[..., None], params["w"]], -1)


def gradients(params, rows):
    """Least squares: the gradient of one row, or of each of several."""

    def loss(params, row):
        return (jnp.asarray(X)[row] @ params["w"] + params["b"] - jnp.asarray(Y)[row]) ** 2 / 2

    return (jax.vmap(jax.grad(loss), (None, 0)) if jnp.ndim(rows) else jax.grad(loss))(params, rows)


def train(optimizer, steps, params=PARAMS, state=None):
    """The last parameters and state, and each step's parameters and rows."""

    def step(carry, _):
        params, state = carry
        rows = next_indices(state)
        updates, state = optimizer.update(gradients(params, rows), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), (params, rows)

    @jit
    def run(params, state):
        return jax.lax.scan(step, (params, optimizer.init(params) if state is None else state), length=steps)

    (params, state), (path, rows) = run(params, state)
    return params, state, path, np.asarray(rows)


def numpy_saga(batches, rates):
    """The iterates of SAGA with a plain gradient step on each first visit."""
    weights, memory, path = np.zeros(4), {}, []
    for rows, rate in zip(map(np.atleast_1d, batches), rates, strict=True):
        gradient = DESIGN[rows].T @ (DESIGN[rows] @ weights - Y[rows]) / len(rows)
        name = tuple(rows)
        correction = np.mean(list(memory.values()), 0) - memory[name] if name in memory else 0
        weights, memory[name] = weights - rate * (gradient + correction), gradient
        path.append(weights)
    return np.array(path)


@pytest.fixture(scope="module")
def trained():
    optimizer = dynasaga(N, 0.05, 4)
    return optimizer, train(optimizer, 130)[1]


def test_docstring_examples():
    result = doctest.testmod(dynajax.optax)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("batch_size", [None, 4])
def test_iterates_match_numpy_under_a_learning_rate_schedule(batch_size):
    *_, path, rows = train(dynasaga(N, optax.linear_schedule(0.05, 0.01, 199), batch_size), 200)
    np.testing.assert_allclose(flat(path), numpy_saga(rows, np.linspace(0.05, 0.01, 200)), atol=1e-5)


@pytest.mark.parametrize(
    ("batch_size", "schedule"), [(None, schedules.linear(5)), (7, schedules.alternating(14))]
)
def test_iterates_equal_the_solvers(batch_size, schedule):
    size, key = batch_size or 1, jax.random.key(3)
    problem = dynajax.linear_model(X, Y, "squared", l2=L2)
    solver = dynajax.dynasaga(schedule, batch_size=size, step_size=0.01, precondition=False)

    def step(state, _):
        state, info = solver.step(problem, state)
        return state, (problem.params(state.weights), info.start)

    @jit
    def run():
        state = solver.init(problem, key)
        return problem.params(state.weights), jax.lax.scan(step, state, length=steps)[1]

    steps = 5 * N // (2 * size)
    (coef, intercept), (expected, starts) = run()
    optimizer = optax.chain(
        scale_by_dynasaga(N, batch_size, schedule=schedule, key=key),
        optax.add_decayed_weights(L2, {"b": False, "w": True}),
        optax.sgd(0.01),
    )
    *_, path, rows = train(optimizer, steps, {"b": intercept, "w": coef})
    positions = np.minimum(starts, N - size)[:, None] + np.arange(size)
    np.testing.assert_array_equal(rows.reshape(steps, size), jit(source_of, static_argnums=1)(positions, N))
    np.testing.assert_allclose(flat(path), np.column_stack([expected.intercept, expected.coef]), atol=1e-5)


@pytest.mark.parametrize("batch_size", [7, 2 * N])
def test_a_short_or_oversized_batch_leaves_the_optimum_where_it_is(batch_size):
    np.testing.assert_allclose(flat(train(dynasaga(N, 0.1, batch_size), 600)[0]), OPTIMUM, atol=1e-5)


@pytest.mark.parametrize("batch_size", [None, 50])
def test_the_sample_grows_and_is_random_on_sorted_rows(batch_size):
    n, count = 10_000, 10_000 // (batch_size or 1)
    rows = upcoming_indices(jit(dynasaga(n, 0.1, batch_size).init)(0.0), 3 * count)
    early = np.unique(rows[: count // 5])
    assert len(early) == n // 10
    assert np.histogram(early, 5, (0, n))[0].min() > 160  # of 200 expected
    np.testing.assert_array_equal(np.sort(rows[2 * count :], None), np.arange(n))


def test_upcoming_indices_are_the_ones_used():
    _, state, _, rows = train(dynasaga(N, 0.01, 7, schedule=schedules.alternating(9)), 43)
    earlier = optax.tree.set(state, step=np.int32(3))
    np.testing.assert_array_equal(upcoming_indices(earlier, 40), rows[3:])


def test_keys_change_the_order():
    init = jit(lambda seed: dynasaga(N, 0.1, 4, key=jax.random.key(seed)).init(0.0))
    assert not np.array_equal(upcoming_indices(init(1), 2), upcoming_indices(init(2), 2))


@pytest.mark.parametrize("shape", [(), (6,)])
def test_scale_by_saga_matches_numpy_on_hostile_input(shape):
    rng, n = np.random.default_rng(1), 5
    saga = scale_by_saga(n)
    state, update, memory, skipped = saga.init(np.zeros(2, np.float32)), jit(saga.update), {}, 0
    for _ in range(80):
        indices = rng.integers(-2, n + 2, shape)
        values = rng.normal(size=(n + 4, 2))[indices]
        values = np.where(rng.random(values.shape) < 0.1, rng.choice([np.nan, np.inf]), values)
        pairs = zip(indices.ravel(), values.reshape(-1, 2), strict=True)
        usable = [(index, value) for index, value in pairs if 0 <= index < n and np.isfinite(value).all()]
        mean = np.mean(list(memory.values()), 0) if memory else 0
        terms = [value + (mean - memory[i] if i in memory else 0) for i, value in dict(usable).items()]
        memory.update(usable)
        skipped += indices.size - len(usable)

        estimate, state = update(values, state, indices=indices, unknown=1)
        np.testing.assert_allclose(estimate, np.mean(terms, 0) if terms else 0, atol=1e-5)
    np.testing.assert_allclose(state.table.entries, [memory[i] for i in range(n)], atol=1e-6)
    assert state.skipped == skipped


def test_a_gradient_that_is_not_finite_is_skipped(trained):
    optimizer, state = trained
    bad = {"b": np.float32([1, np.nan, 1, 1]), "w": np.ones((4, 3), np.float32)}
    updates, after = jit(optimizer.update)(bad, state)
    chex.assert_trees_all_equal(updates, PARAMS)
    chex.assert_trees_all_close(after[0].table[:4], state[0].table[:4], atol=1e-6)
    assert optax.tree.get(after, "skipped") == 1
    np.testing.assert_array_equal(next_indices(after), upcoming_indices(state, 2)[1])


def test_wrong_gradients_say_what_was_expected():
    def update(optimizer, shape, **extra):
        jax.eval_shape(
            lambda: optimizer.update({"w": np.ones(shape)}, optimizer.init({"w": np.ones(3)}), **extra)
        )

    with pytest.raises(
        ValueError, match=r"per-example .* updates\['w'\] must have shape \(3, 3\), got \(3,\)"
    ):
        update(dynasaga(N, 0.1, 3), 3)
    with pytest.raises(ValueError, match=r"no batch axis.* \(3,\), got \(1, 3\)"):
        update(dynasaga(N, 0.1), (1, 3))
    with pytest.raises(ValueError, match=r"\(2, 3\), got \(3,\)"):
        update(scale_by_saga(N), 3, indices=[0, 1])
    for indices in (0.0, [[0]], [True]):
        with pytest.raises(ValueError, match="indices must be an integer or a vector"):
            update(scale_by_saga(N), 3, indices=indices)
    with pytest.raises(TypeError, match="indices"):
        update(scale_by_saga(N), 3)


@pytest.mark.parametrize(
    "setting",
    [{"num_samples": 0}, {"num_samples": 2**31}, {"batch_size": 2.5}, {"batch_size": 0}, {"schedule": "x"}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        dynasaga(**{"num_samples": N, "learning_rate": 0.1, **setting})


def test_next_indices_needs_exactly_one_state():
    state = jax.eval_shape(dynasaga(N, 0.1).init, PARAMS)
    with pytest.raises(ValueError, match="found 0"):
        next_indices(optax.adam(0.1).init(PARAMS))
    with pytest.raises(ValueError, match="found 2"):
        next_indices((state, state))


def test_inject_hyperparams():
    optimizer = optax.inject_hyperparams(dynasaga, ("num_samples", "batch_size"))(N, 0.05, 4)
    state = jit(optimizer.init)(PARAMS)
    state.hyperparams["learning_rate"] = np.float32(0.01)
    params, *_, rows = train(optimizer, 40, state=state)
    expected = numpy_saga(rows, [0.01] * 40)[-1]
    np.testing.assert_allclose(flat(params), expected, atol=1e-5)
    with pytest.raises(ValueError, match="static_args"):
        train(optax.inject_hyperparams(dynasaga)(N, 0.05, 4), 1)


@pytest.mark.parametrize("optimizer", [scale_by_dynasaga(N, 4), scale_by_saga(N)])
def test_tree_map_params_reaches_the_gradients_only(optimizer):
    state = jit(optimizer.init)(PARAMS)
    mapped = optax.tree_map_params(optimizer, lambda leaf: leaf + 1, state)
    for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(mapped), strict=True):
        np.testing.assert_array_equal(new, old + 1 if old.dtype == np.float32 else old)


@pytest.mark.parametrize(("dtype", "x64"), [("bfloat16", False), ("float32", True)])
@pytest.mark.parametrize("transform", [scale_by_dynasaga(N, 7), scale_by_saga(N)])
def test_dtypes_are_stable_and_one_trace_serves(transform, dtype, x64):
    optimizer, traces = optax.chain(transform, optax.sgd(0.1, momentum=0.5)), []

    def step(state, _):
        traces.append(None)
        with jax.numpy_dtype_promotion("strict"):
            return optimizer.update(jnp.ones((7, 3), dtype), state, indices=jnp.arange(7))[::-1]

    with jax.enable_x64(x64):
        state, compiled = jit(optimizer.init)(jnp.zeros(3, dtype)), jit(step, donate_argnums=0)
        for _ in range(3):
            state, _ = compiled(state, None)
        assert len(traces) == 1
        state, updates = jax.eval_shape(lambda state: jax.lax.scan(step, state, length=2), state)
    assert updates.dtype == dtype
    assert state[0].table.entries.dtype == state[0].table.total.dtype == jnp.promote_types(dtype, "float32")


@pytest.mark.parametrize(
    ("own", "shape", "looped"),
    [(False, (), True), (False, (4,), False), (True, (), False), (True, (4,), True)],
)
def test_a_step_does_not_copy_the_table(own, shape, looped):
    slots = 5003
    optimizer = scale_by_saga(slots) if own else scale_by_dynasaga(slots * max(shape, default=1), *shape)

    def step(carry, rows):
        params, state = carry
        rows = rows if own else next_indices(state)
        updates, state = optimizer.update(gradients(params, rows), state, indices=rows)
        return (optax.apply_updates(params, updates), state), None

    run = functools.partial(jax.lax.scan, step) if looped else step
    carry, rows = (PARAMS, jax.eval_shape(optimizer.init, PARAMS)), np.zeros((9,) * looped + shape, np.int32)
    program = jit(run, donate_argnums=0).lower(carry, rows).compile().as_text()
    assert f"[{slots},3]" in program
    assert not re.search(rf"\[{slots}[,\]]\S* (copy|broadcast)\(", program)


MASK = {"b": False, "w": True}
WRAPPERS = {
    "MultiSteps": lambda inner: optax.MultiSteps(inner, 2),
    "apply_if_finite": lambda inner: optax.apply_if_finite(inner, 3),
    "conditionally_mask": lambda inner: optax.conditionally_mask(inner, lambda step: step % 2 == 1),
    "conditionally_transform": lambda inner: optax.conditionally_transform(inner, lambda step: step >= 0),
    "flatten": optax.flatten,
    "masked": lambda inner: optax.masked(inner, MASK),
    "partition": lambda inner: optax.partition({True: inner, False: optax.set_to_zero()}, MASK),
}


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_refuse_per_example_gradients(name, batch_size):
    optimizer = WRAPPERS[name](dynasaga(N, 0.05, batch_size))

    def step():
        optimizer.update(gradients(PARAMS, jnp.arange(batch_size)), optimizer.init(PARAMS), PARAMS)

    with pytest.raises((TypeError, ValueError), match=r"shape|batch axis"):
        jax.eval_shape(step)


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_take_ordinary_gradients(name):
    optimizer = WRAPPERS[name](dynasaga(N, 0.02))
    if name == "masked":
        optimizer = optax.chain(optimizer, optax.freeze({"b": True, "w": False}))
    expected = [0, *np.linalg.lstsq(X, Y)[0]] if name in ("masked", "partition") else OPTIMUM
    np.testing.assert_allclose(flat(train(optimizer, 5000)[0]), expected, atol=1e-4)


@pytest.mark.parametrize("name", sorted(set(WRAPPERS) - {"flatten", "masked", "partition"}))
def test_indices_cannot_be_planned_under_a_wrapper_that_holds_updates_back(name):
    with pytest.raises(ValueError, match="call next_indices"):
        upcoming_indices(jax.eval_shape(WRAPPERS[name](dynasaga(N, 0.02)).init, PARAMS), 2)


def test_sam_refuses_per_example_gradients_and_planned_indices():
    optimizer = optax.contrib.sam(dynasaga(N, 0.05, 3), optax.sgd(0.1))
    with pytest.raises(TypeError, match="carry input and carry output"):
        train(optimizer, 2)
    with pytest.raises(ValueError, match="call next_indices"):
        upcoming_indices(jax.eval_shape(optimizer.init, PARAMS), 2)


def test_lookahead_may_not_reset_the_table():
    optimizer = optax.lookahead(dynasaga(N, 0.05), 5, 0.5, reset_state=True)
    params = optax.LookaheadParams.init_synced(PARAMS)
    update = functools.partial(jax.eval_shape, optimizer.update, PARAMS, params=params)
    with pytest.raises(ValueError, match="reset_state"):
        update(update(jax.eval_shape(optimizer.init, params))[1])


def test_checkpoints_restore_the_run(trained, tmp_path):
    state = trained[1]
    blank = jax.tree.map(np.zeros_like, state)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", blank)
    for restored in (from_orbax, serialization.from_bytes(blank, serialization.to_bytes(state))):
        chex.assert_trees_all_equal(restored, state)
        np.testing.assert_array_equal(upcoming_indices(restored, 2), upcoming_indices(state, 2))


def test_flax_train_state():
    model, inputs, targets = linen.Dense(1), X.reshape(10, 6, 3), Y.reshape(10, 6, 1)
    params = model.init(jax.random.key(0), X)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=dynasaga(10, 0.1))

    @jit
    def step(state, x, y):
        grads = jax.grad(lambda params: optax.l2_loss(state.apply_fn({"params": params}, x), y).mean())
        return state.apply_gradients(grads=grads(state.params))

    for batch in upcoming_indices(state, 400):
        state = step(state, inputs[batch], targets[batch])
    np.testing.assert_allclose(np.append(state.params["bias"], state.params["kernel"]), OPTIMUM, atol=1e-4)


@pytest.mark.parametrize("batch_size", [None, 6])
def test_flax_nnx_optimizer(batch_size):
    # nnx imports private parts of jax, so it can lag behind the newest release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, dynasaga(N if batch_size else 10, 0.1, batch_size), wrt=nnx.Param)
    grads = nnx.grad(lambda model, x, y: optax.l2_loss(model(x), y).mean())
    shape = (N,) if batch_size else (10, 6)
    inputs, targets = jnp.asarray(X.reshape(*shape, 3)), jnp.asarray(Y.reshape(*shape, 1))

    @nnx.jit
    def step(model, optimizer):
        rows = next_indices(optimizer.opt_state)
        each = nnx.vmap(grads, in_axes=(None, 0, 0)) if batch_size else grads
        optimizer.update(model, each(model, inputs[rows], targets[rows]))
        return rows

    planned = upcoming_indices(optimizer.opt_state, 400)
    np.testing.assert_array_equal([step(model, optimizer) for _ in planned], planned)
    np.testing.assert_allclose(np.append(model.bias[...], model.kernel[...]), OPTIMUM, atol=1e-4)
