"""The product of a matrix's transpose with itself."""

import jax
import jax.numpy as jnp

_WIDE = 256  # columns, below which three products cost more than they save


def gram(rows: jax.Array) -> jax.Array:
    """``rows.T @ rows``. XLA does not use its symmetry, so a wide one mirrors a quarter."""
    if rows.shape[1] < _WIDE:
        return rows.T @ rows
    left, right = jnp.array_split(rows, 2, axis=1)
    mixed = left.T @ right
    return jnp.block([[left.T @ left, mixed], [mixed.T, right.T @ right]])
