"""Tries GPU kernels on a small input before they are trusted with a real one."""

import os
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def is_interpreted() -> bool:
    """Says whether Triton's interpreter stands in for a GPU, and so takes CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def runs_triton(device: torch.device) -> bool:
    """Says whether a device's tensors go to the Triton kernels."""
    return device.type == "cuda" or is_interpreted()


def checked(name: str, build_and_check: Callable[[], T]) -> T | None:
    """Returns kernels that passed their check, or warns and returns `None`.

    Callers cache the answer, and run the PyTorch reference on `None`.

    Args:
        name: What the warning calls the kernels.
        build_and_check: Imports the kernels, compares them with the reference on a small input,
            for example with `torch.testing.assert_close`, and returns them. It may raise anything.
    """
    try:
        return build_and_check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing Triton, a compiler's failure or a wrong answer.
        cause = " ".join(str(error).split())[:300]
        warnings.warn(
            f"specstep's Triton {name} failed the first-use check, so the much slower PyTorch "
            f"reference runs ({type(error).__name__}: {cause})",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
