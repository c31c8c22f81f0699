"""Equal columns of a sparse matrix, which share one weight.

Most columns of text or of hashed features are empty, or occur in the same one or two rows as others do.
Under equal penalties their coefficients are equal, so the solver need only carry one of them.
"""

from typing import NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_array

from dynajax._problems import inputs
from dynajax._problems.csr import coarse
from dynajax._problems.inputs import Array
from dynajax.penalties import per_column

_MOSTLY_DISTINCT = 0.75
_WIDE = 32  # entries per column, beyond which work on the weights is too little to matter


class Ties(NamedTuple):
    """An orthonormal map from merged columns to those of X, which keeps lengths and the ridge as they are.

    Attributes:
        merged: The merged column of each column of X, or their number for an empty column.
        leaders: A column of X for each merged one. Those that only pad the number repeat column 0.
        lengths: The square root of how many columns each stands for.
    """

    merged: Array
    leaders: Array
    lengths: Array

    def expand(self, values: jax.Array) -> jax.Array:
        """The coefficients of X for those of the merged columns."""
        return (values / per_column(self.lengths, values)).at[self.merged].get(mode="fill", fill_value=0)

    def project(self, values: jax.Array) -> jax.Array:
        """The transpose of `expand`."""
        sums = jax.ops.segment_sum(values, self.merged, len(self.leaders))
        return sums / per_column(self.lengths, sums)

    def lasso(self, strength: Array) -> Array:
        """The lasso strengths of the merged columns."""
        return strength[self.leaders] * self.lengths

    def allows(self, strength: Array) -> bool:
        """Whether merged columns have equal strengths."""
        merged, leaders, strength = map(np.asarray, (self.merged, self.leaders, strength))
        used = merged < len(leaders)
        return np.array_equal(strength[used], strength[leaders[merged[used]]])


def merge(X: csr_array, counts: np.ndarray, alike: bool) -> tuple[csr_array, np.ndarray, Ties | None]:
    """X with equal columns merged if that pays, its counts of entries, and the ties.

    Unless all columns are penalised ``alike``, only empty ones are equal.
    """
    used = np.flatnonzero(counts)
    first = groups = np.arange(len(used))
    if alike and X.nnz <= _WIDE * len(used):
        first, groups = _equal_columns(X, used)
    leaders, number = used[first], int(coarse(len(first) or 1))
    if number > _MOSTLY_DISTINCT * len(counts):
        return X, counts, None
    merged = np.full(len(counts), number, np.int32)
    merged[used] = groups
    lengths = np.sqrt(np.bincount(groups, minlength=number).clip(1), dtype=inputs.working_dtype(X.dtype))
    X = X[:, leaders]
    X = csr_array((X.data * lengths[X.indices], X.indices, X.indptr), (X.shape[0], number))
    padding = 0, number - len(leaders)
    return X, np.pad(counts[leaders], padding), Ties(merged, np.pad(leaders, padding), lengths)


def _equal_columns(X: csr_array, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One of each group of equal columns, in order, and each column's group."""
    # Two random projections agree only for equal columns. They take the entries' bits, so that one huge
    # entry cannot round the others away.
    values = X.data.astype(inputs.working_dtype(X.dtype), copy=False)
    bits = csr_array((values.view(f"i{values.itemsize}"), X.indices, X.indptr), X.shape)
    key, check = (bits.T @ np.random.default_rng(0).random((X.shape[0], 2)))[used].T
    order = np.argsort(key)
    starts = np.append(True, (np.diff(key[order]) != 0) | (np.diff(check[order]) != 0))[: len(used)]
    first = np.empty_like(order)
    first[order] = order[starts][np.cumsum(starts) - 1]
    leads = first == np.arange(len(used))
    return np.flatnonzero(leads), (np.cumsum(leads) - 1)[first]
