import contextlib
import os

import jax
import jax.monitoring
import pytest

# Read when the first array is made. The sharding tests need the devices, and the other tests use the first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))
# The data is small, so nearly all of the time goes into compiling.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: event.endswith("backend_compile_duration") and _compiled.append(details)
)


@pytest.fixture
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def compilations():
    """A context whose list holds, once it is left, an entry for each program compiled inside it."""

    @contextlib.contextmanager
    def watch():
        before, seen = len(_compiled), []
        yield seen
        seen.extend(_compiled[before:])

    return watch
