"""Fit convex models to a lot of data with DynaSAGA: SAGA on a sample that starts small and grows."""

from dynajax import losses, optax, paper, penalties, schedules, theory
from dynajax._engine.solver import Info, Solver, dynasaga, saga
from dynajax._engine.state import State, Status
from dynajax._problems.base import Problem
from dynajax._problems.build import linear_model
from dynajax._problems.linear import LinearModel, Params
from dynajax._solve import ConvergenceWarning, History, Result, solve

__all__ = [
    "ConvergenceWarning",
    "History",
    "Info",
    "LinearModel",
    "Params",
    "Problem",
    "Result",
    "Solver",
    "State",
    "Status",
    "dynasaga",
    "linear_model",
    "losses",
    "optax",
    "paper",
    "penalties",
    "saga",
    "schedules",
    "solve",
    "theory",
]
