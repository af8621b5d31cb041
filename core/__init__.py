"""Requests, their options, errors and the communicator.

Names load on first use, so that the modules here that need no torch do not import it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specstep.core.errors import ModelLoadError as ModelLoadError
    from specstep.core.errors import RankError as RankError
    from specstep.core.errors import RequestError as RequestError
    from specstep.core.errors import SpecstepError as SpecstepError
    from specstep.core.feed import Feed as Feed
    from specstep.core.request import LlmRequest as LlmRequest
    from specstep.core.request import ScheduledRequests as ScheduledRequests
    from specstep.core.results import Logprob as Logprob
    from specstep.core.sampling_params import GuidedDecodingParams as GuidedDecodingParams
    from specstep.core.sampling_params import SamplingParams as SamplingParams

_NAMES_IN = {
    "errors": ("ModelLoadError", "RankError", "RequestError", "SpecstepError"),
    "feed": ("Feed",),
    "request": ("LlmRequest", "ScheduledRequests"),
    "results": ("Logprob",),
    "sampling_params": ("GuidedDecodingParams", "SamplingParams"),
}

__all__ = [name for names in _NAMES_IN.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_IN.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
