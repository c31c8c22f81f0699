"""Rows spread over four virtual devices, and over two processes."""

import math
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import reference
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import dynajax

N = 40_000
X, Y = reference.dataset("logistic", N)
X, Y = X[np.argsort(Y)], np.sort(Y)  # so that most devices see one class only
MODEL = reference.Model(X, Y, "logistic", l2=1e-5)


def sharded(axis_type, *arrays):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(axis_type,))
    rows = NamedSharding(mesh, PartitionSpec("rows"))
    return [jax.make_array_from_callback(array.shape, rows, array.__getitem__) for array in arrays]


def build(X, y):
    return dynajax.linear_model(X, y, "logistic", l2=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_unlike_shards_reach_the_optimum(axis_type):
    problem = build(*sharded(axis_type, X, Y))
    result = dynajax.solve(problem)
    assert result.converged
    assert MODEL.gap(result.params) < 1e-6
    large = [leaf for leaf in jax.tree.leaves((problem, result.state)) if leaf.size >= N]
    assert len(large) >= 3  # X, y and the table
    assert all(4 * leaf.addressable_shards[0].data.size == leaf.size for leaf in large)


def test_statistical_accuracy_takes_few_passes():
    problem = build(*sharded(AxisType.Auto, X, Y))
    results = [dynajax.solve(problem, key=jax.random.key(seed), tol="statistical") for seed in range(7)]
    # A fit to half of the rows leaves (parameters / 2n) on average.
    assert np.median([MODEL.gap(result.params) for result in results]) * MODEL.minimum < 10 / (2 * N)
    assert np.median([result.passes for result in results]) <= 3


def test_a_sharded_run_resumes_from_host_arrays():
    problem = build(*sharded(AxisType.Auto, X, Y))
    stored = jax.device_get(dynajax.solve(problem, tol=0, max_passes=1).state.arrays())
    resumed = dynajax.solve(problem, tol=0, max_passes=1, state=stored)
    np.testing.assert_array_equal(
        resumed.params.coef, dynajax.solve(problem, tol=0, max_passes=2).params.coef
    )


def test_a_bad_value_on_one_device_is_refused():
    with pytest.raises(ValueError, match="X contains NaN"):
        build(*sharded(AxisType.Auto, np.where(np.arange(N)[:, None] == N - 5, np.nan, X), Y))


def test_under_jit_no_rows_travel_between_devices():
    data = sharded(AxisType.Explicit, X, Y)
    compiled = jax.jit(lambda X, y: dynajax.solve(build(X, y))).lower(*data).compile()
    results = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-\w+)(?:-start)?\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    assert shapes
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < N // 4
    assert MODEL.gap(compiled(*data).params) < 1e-6


def test_two_processes_reach_the_optimum(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    outputs = [tmp_path / f"{rank}.npy" for rank in range(2)]
    hosts = [
        subprocess.Popen([sys.executable, __file__, address, str(rank), output], env=environment)
        for rank, output in enumerate(outputs)
    ]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = map(np.load, outputs)
    np.testing.assert_array_equal(first, second)
    assert MODEL.gap((first[:-1], first[-1])) < 1e-6


def host(address, rank, output):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    result = dynajax.solve(build(*sharded(AxisType.Auto, X, Y)))
    assert result.converged
    np.save(output, np.append(*jax.device_get(result.params)))


if __name__ == "__main__":
    host(*sys.argv[1:])
