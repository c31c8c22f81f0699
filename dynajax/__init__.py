"""Fit convex models to a lot of data with DynaSAGA: SAGA on a sample that starts small and grows."""

from dynajax import losses, optax, paper, penalties, schedules, theory
from dynajax._engine.solver import Info, Solver, dynasaga, saga
from dynajax._engine.state import State, Status
from dynajax._path import Path, path
from dynajax._problems.base import Problem
from dynajax._problems.build import linear_model
from dynajax._problems.finite_sum import finite_sum
from dynajax._problems.linear import LinearModel, Params
from dynajax._run import History
from dynajax._solve import ConvergenceWarning, Result, solve

__all__ = [
    "ConvergenceWarning",
    "History",
    "Info",
    "LinearModel",
    "Params",
    "Path",
    "Problem",
    "Result",
    "Solver",
    "State",
    "Status",
    "dynasaga",
    "finite_sum",
    "linear_model",
    "losses",
    "optax",
    "paper",
    "path",
    "penalties",
    "saga",
    "schedules",
    "solve",
    "theory",
]
