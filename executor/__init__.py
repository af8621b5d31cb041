"""The step loop, the scheduler and agreement between ranks."""

from specstep.executor.py_executor import PyExecutor

__all__ = ["PyExecutor"]
