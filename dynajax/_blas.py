"""Keep LAPACK to one thread while a solver runs.

XLA calls SciPy's LAPACK for a few small factorisations. Its threads gain nothing at that size, and then
spin on the cores that XLA's own threads need, which can double the time of a fit.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  (loaded now, so that the controller finds it)
from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)
_holder = threading.Lock()


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """The limit is the whole process's, so only one thread at a time may set and restore it."""
    with contextlib.ExitStack() as stack:
        if _holder.acquire(blocking=False):
            stack.callback(_holder.release)
            stack.enter_context(_controller().limit(limits=1, user_api="blas"))
        yield
