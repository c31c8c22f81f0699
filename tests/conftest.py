import os

import jax
import pytest

# Read when the first array is made. The sharding tests need the devices, and the other tests use the first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))


@pytest.fixture
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)
