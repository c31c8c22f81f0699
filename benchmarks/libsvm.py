"""Load LIBSVM files, plain or compressed, from a folder."""

import bz2
import gzip
import lzma
from pathlib import Path

import numpy as np
import scipy.sparse
from sklearn.datasets import load_svmlight_file

_OPENERS = {"": open, ".xz": lzma.open, ".bz2": bz2.open, ".gz": gzip.open}


def find(folder: str | Path, name: str) -> Path | None:
    """The file of that name in the folder, with or without the suffix of a compression."""
    paths = (Path(folder, name + suffix) for suffix in _OPENERS)
    return next((path for path in paths if path.is_file()), None)


def load(folder: str | Path, name: str) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """X in float32, and y as the file has it."""
    path = find(folder, name)
    if path is None:
        raise FileNotFoundError(f"{folder} has no file {name}, nor one that adds .xz, .bz2 or .gz")
    with _OPENERS.get(path.suffix, open)(path, "rb") as file:
        X, y = load_svmlight_file(file, dtype=np.float32, zero_based=False)
    # scikit-learn's solvers refuse the 64-bit indices that its loader returns.
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return scipy.sparse.csr_array(X), y
