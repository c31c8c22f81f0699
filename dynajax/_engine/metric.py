"""The preconditioner: an eigendecomposition of a sample's curvature."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dynajax import _random
from dynajax._problems.base import Problem

_LEAST_EIGENVALUE = 8  # in roundings of the largest; anything smaller is noise
_POWER_STEPS = 5
_FLAT = 0.05
# Wide rows leave many directions to the ridge alone, and rescaling columns would spread their one eigenvalue.
_DIAGONAL_RIDGE = 10


class Metric(NamedTuple):
    """A positive definite stand-in for the Hessian.

    Once each column is multiplied by ``scale``, its eigenvectors are products of a column of
    ``basis`` and one of ``output_basis``. Outside a basis of low rank it has the least eigenvalue
    found inside; with no basis it is the identity. If no step needs true eigenvectors, the basis is any
    factor of the inverse, and the eigenvalues are one.
    """

    scale: jax.Array  # shaped to broadcast against the weights
    basis: jax.Array | None
    output_basis: jax.Array | None
    eigenvalues: jax.Array | None  # (rank,) or (rank, outputs)
    per_row: jax.Array  # the curvature that a typical row gives each column

    @property
    def joint(self) -> bool:
        """Whether the basis spans columns and outputs at once."""
        return self.basis is not None and len(self.basis) > len(self.scale)

    @property
    def whole(self) -> bool:
        """Whether the metric is a full matrix over all weights."""
        return self.basis is not None and self.output_basis is None and len(self.basis) == self.basis.shape[1]

    def solve(self, gradient: jax.Array, shift: ArrayLike = 0.0) -> jax.Array:
        """Multiply by the inverse, after adding a multiple of the diagonal."""
        return self.scale * self._spectral(self.scale * gradient, lambda value: 1 / (value + shift))

    def sketch(self, seed: jax.Array, width: int) -> jax.Array:
        """Random directions over the columns whose covariance is the inverse."""
        columns = len(self.scale)
        noise = _random.signs(
            seed, (columns if self.basis is None else len(self.basis), width), self.scale.dtype
        )
        if self.basis is not None and self.eigenvalues is not None:
            values = self.eigenvalues.reshape(len(self.eigenvalues), -1).mean(1, keepdims=True)
            if len(values) < columns:
                noise = self._replace(output_basis=None, eigenvalues=values)._spectral(noise, jax.lax.rsqrt)
            else:
                noise = (self.basis @ (noise * jax.lax.rsqrt(values))).reshape(columns, -1, width)
                noise = noise[
                    :, np.arange(width) % noise.shape[1], np.arange(width)
                ]  # the outputs take turns
        return self.scale.reshape(-1, 1) * noise

    def _spectral(self, vector: jax.Array, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        if self.basis is None or self.eigenvalues is None:
            return vector * function(jnp.ones((), vector.dtype))
        if self.whole:
            return (self.basis @ (function(self.eigenvalues) * (vector.ravel() @ self.basis))).reshape(
                vector.shape
            )
        rest = function(self.eigenvalues.min()) if len(self.eigenvalues) < len(vector) else None
        factors = function(self.eigenvalues) - (0 if rest is None else rest)
        parts = (vector.T @ self.basis).T
        if self.output_basis is None:
            result = self.basis @ (factors * parts)
        else:
            result = self.basis @ ((factors * (parts @ self.output_basis)) @ self.output_basis.T)
        return result if rest is None else result + rest * vector


def identity(weights: jax.Array, rank: int, seed: jax.Array) -> Metric:
    """The metric before any data is seen."""
    (columns, *outputs), dtype = weights.shape, weights.dtype
    scale = jnp.ones((columns, *[1] * len(outputs)), dtype)
    if rank == 0:
        return Metric(scale, None, None, None, scale)
    if rank == weights.size:
        return Metric(scale, jnp.eye(rank, dtype=dtype), None, jnp.ones(rank, dtype), scale)
    basis = jnp.eye(rank, dtype=dtype) if rank == columns else _random.signs(seed, (columns, rank), dtype)
    output_basis = jnp.eye(*outputs, dtype=dtype) if outputs else None
    return Metric(scale, basis, output_basis, jnp.ones((rank, *outputs), dtype), scale)


def fit(
    previous: Metric, sample: Problem, weights: jax.Array, extra_rows: ArrayLike, seed: jax.Array
) -> Metric:
    """The metric of a sample whose row weights sum to one.

    ``extra_rows`` is the weight of an imagined row for each column alone, which keeps steps short in
    directions that the sample has barely seen.
    """
    curvature, limits = sample.curvature(weights, seed), jnp.finfo(weights.dtype)
    inflation = _DIAGONAL_RIDGE if previous.basis is None else 1
    ridge = inflation * sample.l2.ravel() + extra_rows * curvature.per_row
    scale = jax.lax.rsqrt(jnp.maximum(jnp.abs(curvature.diagonal) + ridge, limits.tiny**0.5))
    shape = previous.scale.shape
    fitted = previous._replace(scale=scale.reshape(shape), per_row=curvature.per_row.reshape(shape))
    if previous.basis is None:
        return fitted
    ridge *= scale**2
    if previous.joint:
        assert curvature.joint is not None
        classes = weights.shape[1]
        wide = jnp.repeat(scale, classes)
        matrix = wide[:, None] * curvature.joint() * wide + jnp.diag(jnp.repeat(ridge, classes))
        if sample.smooth:  # softmax is flat along the directions that move all classes alike
            matrix += jnp.kron(
                jnp.eye(len(scale), dtype=scale.dtype), jnp.full((classes, classes), 1 / classes, scale.dtype)
            )
    elif previous.basis.shape[1] == len(scale):
        matrix = scale[:, None] * curvature.matrix() * scale + jnp.diag(ridge)
    if len(previous.basis) > previous.basis.shape[1]:
        # Starting from the last basis makes each fit one more step of subspace iteration.
        image = scale[:, None] * curvature.times(scale[:, None] * previous.basis)
        eigenvalues, basis = _nystrom(previous.basis, image + ridge[:, None] * previous.basis)
    elif curvature.semidefinite and sample.smooth and previous.output_basis is None:
        return fitted._replace(basis=_inverse_factor(matrix))  # nothing will shift its eigenvalues
    else:
        eigenvalues, basis = jnp.linalg.eigh(matrix, symmetrize_input=False)
    output_basis = None
    if previous.output_basis is not None:
        factors, output_basis = jnp.linalg.eigh(curvature.outputs)
        # Only a non-smooth penalty pulls along the flat direction.
        factors = (
            (jnp.abs(factors) / jnp.maximum(factors.mean(), limits.tiny))
            .at[0]
            .set(1 if sample.smooth else _FLAT)
        )
        from_ridge = (ridge @ basis**2)[:, None]
        eigenvalues = jax.nn.relu(eigenvalues[:, None] - from_ridge) * factors + from_ridge
    eigenvalues = jnp.abs(eigenvalues)
    eigenvalues = jnp.maximum(eigenvalues, _LEAST_EIGENVALUE * limits.eps * jnp.maximum(eigenvalues.max(), 1))
    return fitted._replace(basis=basis, output_basis=output_basis, eigenvalues=eigenvalues)


def smoothness(
    batch: Problem, weights: jax.Array, precondition: Callable[[jax.Array], jax.Array], seed: jax.Array
) -> jax.Array:
    """The largest eigenvalue of a batch's preconditioned mean Hessian, by power iteration."""
    hessian = batch.hessian(weights)

    def iterate(_: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        direction = precondition(carry[0])
        image = hessian(direction) / batch.num_rows + batch.l2 * direction
        growth = jnp.linalg.norm(image.ravel())
        return image / jnp.maximum(growth, jnp.finfo(weights.dtype).tiny), growth

    start = _random.signs(seed, weights.shape, weights.dtype) / weights.size**0.5
    return jax.lax.fori_loop(0, _POWER_STEPS, iterate, (start, jnp.zeros((), weights.dtype)))[1]


def _inverse_factor(matrix: jax.Array) -> jax.Array:
    """A factor of the inverse, at a tenth of the cost of eigenvectors."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    floor = _LEAST_EIGENVALUE * jnp.finfo(matrix.dtype).eps * jnp.linalg.norm(matrix, axis=1).max() ** 2
    lower = jax.lax.linalg.cholesky(matrix + floor * identity, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True, trans="T")


def _nystrom(probes: jax.Array, image: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leading eigenvalues and eigenvectors of a matrix, from its image of some directions."""
    values, vectors = jnp.linalg.eigh(probes.T @ image)
    limits = jnp.finfo(values.dtype)
    values = jnp.maximum(jnp.abs(values), _LEAST_EIGENVALUE * limits.eps * values.max() + limits.tiny)
    basis, roots, _ = jnp.linalg.svd(image @ (vectors * jax.lax.rsqrt(values)), full_matrices=False)
    return roots**2, basis
