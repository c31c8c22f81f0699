"""Work on the host: the copy of a dense matrix, and LAPACK's threads."""

import numpy as np
import pytest
import threadpoolctl

import dynajax
from dynajax import _blas
from dynajax._problems import host
from dynajax._problems.base import shuffle_on_host


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (300_007, 5), (2_003, 700), (3, 300_000)])
@pytest.mark.parametrize(("order", "by_column"), [("C", False), ("C", True), ("F", False)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_the_copy_is_the_shuffled_matrix_less_its_centre(shape, order, by_column, dtype):
    X = np.asarray(np.random.default_rng(0).normal(0, 100, shape), dtype, order)
    rows, centre = shuffle_on_host(len(X)), X[0].astype(np.float32) + 0.5
    values, low, high = host.shuffled(X, rows, centre, by_column)
    expected = (X[rows] - centre).astype(np.float32)
    np.testing.assert_array_equal(values.T if by_column else values, expected)
    np.testing.assert_array_equal([low, high], [X.min(0), X.max(0)])


def test_blas_gets_its_threads_back():
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        # As two fits in two threads would, of which the first to start is the first to end.
        first, second = _blas.single_threaded(), _blas.single_threaded()
        first.__enter__(), second.__enter__()
        assert threads() == {1}
        first.__exit__(None, None, None), second.__exit__(None, None, None)
        dynajax.solve(dynajax.linear_model([[0.0], [1.0], [2.0]], [1.0, 3.0, 4.0], "squared"))
        assert threads() == before
