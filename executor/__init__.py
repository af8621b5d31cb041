"""The step loop, what plans its steps, and the engine that shares it between callers."""

from specstep.executor.budget import DraftBudget
from specstep.executor.py_executor import PyExecutor

__all__ = ["DraftBudget", "PyExecutor"]
