"""`solve`: run a solver to its goal."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from dynajax import _random
from dynajax._engine import resume
from dynajax._engine.solver import DEFAULT_TOL, Solver, dynasaga
from dynajax._engine.state import Goal, State, Status
from dynajax._problems import inputs
from dynajax._problems.base import Problem

_DEFAULT_PASSES = 1000
_CHUNK_SECONDS = 0.5  # between two chances for Ctrl-C and the progress bar
_FIRST_CHUNK = 2**29  # multiplications; about that long on a slow machine

_ADVICE = {
    Status.OUT_OF_BUDGET: "the budget ran out; raise max_passes, or resume from result.state. If the classes "
    "can be separated, there is no minimiser without a penalty",
    Status.DIVERGED: "the weights or the objective overflowed; shorten step_size, or leave it to the solver",
    Status.PRECISION_LIMIT: "rounding stops further progress; use float64 (jax_enable_x64) or a larger tol. If "
    "the classes can be separated, there is no minimiser without a penalty",
}


class ConvergenceWarning(UserWarning):
    """A run ended before it reached its tolerance."""


class History(NamedTuple):
    """A run at the start and after each interval, along axis 0.

    Attributes:
        passes: The work done by then.
        sample_size: The rows in the sample.
        values: What ``record`` returned.
    """

    passes: jax.Array
    sample_size: jax.Array
    values: Any


class Result(NamedTuple):
    """What `solve` found.

    Attributes:
        params: The fitted parameters.
        converged: Whether the gap is within the tolerance.
        status: Why the run ended, as the value of a `Status`.
        gap: The estimate of the objective less its minimum; infinite if there is none yet.
        passes: This call's gradient evaluations, divided by the number of rows.
        state: The state to resume from.
        history: The record, if one was asked for.
    """

    params: Any
    converged: jax.Array
    status: jax.Array
    gap: jax.Array
    passes: jax.Array
    state: State
    history: History | None


def solve(
    problem: Problem,
    solver: Solver | None = None,
    *,
    key: jax.Array | None = None,
    tol: float | jax.Array | Literal["statistical"] = DEFAULT_TOL,
    max_passes: float | jax.Array | None = None,
    state: State | Mapping[str, Any] | None = None,
    params: Any = None,
    record: Callable[[Any], Any] | None = None,
    record_every: float = 0.25,
    progress: bool = False,
) -> Result:
    """Minimise a problem's objective.

    Under `jax.jit` the run is one compiled program. Called eagerly, the same loop runs in chunks of
    about half a second.

    Args:
        problem: From `linear_model` or `finite_sum`.
        solver: `dynasaga` with its defaults, unless given.
        key: The random key; a fixed one unless given.
        tol: The gap to the optimum to stop at, as a share of the objective. ``"statistical"`` stops
            at the gap that an exact fit to a random half of the rows would leave. Zero spends the
            whole budget.
        max_passes: This call's budget, in gradient evaluations per row; 1000 unless given.
        state: An earlier result's state or its stored `State.arrays`, which is left intact. On the same
            problem the run carries on exactly. With more rows at the end, or other penalties, weights or
            settings, it starts from the state's parameters.
        params: Parameters to start from, in place of a state. All rows are used from the first step.
        record: A function of the parameters, whose values go into ``result.history``.
        record_every: The passes between two records.
        progress: Whether to show a progress bar in an eager call.

    Raises:
        ValueError: On bad settings, or a state that belongs to another problem.

    Warns:
        ConvergenceWarning: If an eager call misses a tolerance other than zero.
    """
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must come from linear_model or finite_sum, got {type(problem).__name__}")
    solver = dynasaga() if solver is None else solver
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be a solver such as dynajax.dynasaga(), got {solver!r}")
    problem, key = problem.anonymous(), jax.random.key(0) if key is None else key
    per_pass = solver.plan(problem).num_batches
    goal = _goal(tol, max_passes, per_pass, problem.initial.dtype)
    if not 0 < record_every < math.inf:
        raise ValueError(f"record_every must be a positive number of passes, got {record_every}")
    state = _start(solver, problem, key, goal, state, params)
    interval = record_every * per_pass

    if any(map(inputs.traced, jax.tree.leaves((state, goal)))):
        state, history = _run_traced(solver, problem, state, goal, record, interval)
        return _result(solver, problem, state)._replace(state=state, history=history)
    state, history = _run_eagerly(solver, problem, state, goal, record, interval, progress)
    result = _result(solver, problem, state)._replace(state=state, history=history)
    status = Status(int(np.asarray(result.status)))
    if status == Status.INVALID_INPUT:
        raise ValueError("the problem's input is invalid, or its objective is not finite at the start")
    if status != Status.CONVERGED and (goal.wanted or status == Status.DIVERGED):
        message = f"not converged after {result.passes:.4g} passes, with a gap of about {result.gap:.1e}"
        warnings.warn(f"{message}: {_ADVICE[status]}.", ConvergenceWarning, stacklevel=2)
    return result


def _start(solver: Solver, problem: Problem, key: jax.Array, goal: Goal, stored: Any, params: Any) -> State:
    fresh = solver.init(problem, key)
    if stored is None and params is None:
        return fresh
    if stored is None:
        params, checks = jax.tree.map(jnp.asarray, problem.checked(params)), inputs.Checks()
        for leaf in jax.tree.leaves(params):
            checks.finite("params", leaf)
        return _warm_start(solver, problem, fresh, params)
    if params is not None:
        raise ValueError("pass state or params, not both")
    old, whole = resume.fitted(stored, fresh)
    for leaf in jax.tree.leaves(old.params):
        inputs.Checks().finite("state", leaf)
    state = _carry_on(solver, problem, fresh, old, whole, goal)
    inputs.Checks().require(state.status == fresh.status, resume.FOREIGN)
    return state


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _warm_start(solver: Solver, problem: Problem, fresh: State, params: Any) -> State:
    return resume.warm_start(problem, solver.plan(problem), fresh, params)


@functools.partial(jax.jit, static_argnums=(0, 4))
def _carry_on(solver: Solver, problem: Problem, fresh: State, old: State, whole: bool, goal: Goal) -> State:
    state = resume.carry_on(problem, solver.plan(problem), fresh, old, whole, goal)
    return jax.tree.map(jnp.copy, state)  # the run overwrites its buffers, so none may be the caller's


def _goal(tol: Any, max_passes: Any, per_pass: int, dtype: Any) -> Goal:
    statistical = isinstance(tol, str)
    if statistical and tol != "statistical":
        raise ValueError(f"tol must be a number or 'statistical', got {tol!r}")
    tol = inputs.numbers("tol", DEFAULT_TOL if statistical else tol)
    most = _random.MAX_SIZE // 2 // per_pass
    passes = inputs.numbers("max_passes", min(_DEFAULT_PASSES, most) if max_passes is None else max_passes)
    checks = inputs.Checks()
    checks.require((tol >= 0) & (tol < np.inf), f"tol must be a finite number >= 0, got {tol}")
    checks.require(passes >= 0, f"max_passes must be a number >= 0, got {passes}")
    checks.require(
        passes <= most, f"max_passes can be at most {most:,} here, since steps are counted in 32 bits"
    )
    budget = inputs.namespace(passes).round(passes.clip(0, most) * float(per_pass)).astype(np.int32)
    return Goal(tol.astype(dtype), np.asarray(statistical), budget)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _advance(solver: Solver, problem: Problem, state: State, goal: Goal, pause: jax.Array) -> State:
    return solver.advance(problem, state, goal, pause)


@functools.partial(jax.jit, static_argnums=0)
def _result(solver: Solver, problem: Problem, state: State) -> Result:
    passes = solver.plan(problem).passes(state.work, state.weights.dtype)
    converged = state.status == Status.CONVERGED.value
    params = jax.tree.map(jnp.copy, state.params)
    return Result(params, converged, state.status, state.accuracy.gap, passes, None, None)


def _snapshot(solver: Solver, problem: Problem, state: State, record: Callable) -> History:
    result = _result(solver, problem, state)
    return History(result.passes, state.sample_size + 0, record(result.params))


def _run_traced(
    solver: Solver, problem: Problem, state: State, goal: Goal, record: Callable | None, interval: float
) -> tuple[State, History | None]:
    if record is None:
        return solver.advance(problem, state, goal, jnp.int32(_random.MAX_SIZE)), None
    if inputs.traced(goal.budget):
        raise ValueError("record needs a concrete max_passes, which sets the length of the history")

    def run(state: State, pause: jax.Array) -> tuple[State, History]:
        state = solver.advance(problem, state, goal, pause)
        return state, _snapshot(solver, problem, state, record)

    pauses = np.unique(np.round(np.arange(0, goal.budget, interval)))
    return jax.lax.scan(
        run, state, np.append(pauses[pauses < goal.budget], _random.MAX_SIZE).astype(np.int32)
    )


def _run_eagerly(
    solver: Solver,
    problem: Problem,
    state: State,
    goal: Goal,
    record: Callable | None,
    interval: float,
    progress: bool,
) -> tuple[State, History | None]:
    plan = solver.plan(problem)
    outputs = problem.initial.size // len(problem.initial)
    chunk = max(1, _FIRST_CHUNK // (plan.batch_size * problem.row_size * (1 + outputs // 8) + 2**12))
    work, status, next_record = 0, Status.RUNNING.value, 0 if record else _random.MAX_SIZE
    snapshots = []
    with tqdm(unit=" passes", disable=not progress) as bar:
        while True:
            if record and (work >= next_record or status != Status.RUNNING):
                snapshots.append(_snapshot(solver, problem, state, record))
                next_record = max(work + 1, round((math.floor((work + 0.5) / interval) + 1) * interval))
            if status != Status.RUNNING:
                break
            started, before = time.perf_counter(), work
            state = _advance(
                solver, problem, state, goal, np.int32(min(work + chunk, next_record, _random.MAX_SIZE))
            )
            work, status, size, gap = (
                np.array(leaf).item()
                for leaf in (state.work, state.status, state.sample_size, state.accuracy.gap)
            )
            speed = (work - before) / (time.perf_counter() - started)
            chunk = max(1, chunk // 2, min(4 * chunk, int(speed * _CHUNK_SECONDS)))
            bar.set_postfix(rows=size, gap=f"{gap:.1e}", refresh=False)
            bar.update(round(work / plan.num_batches, 2) - bar.n)
    return state, jax.tree.map(lambda *leaves: np.stack(leaves), *snapshots) if record else None
