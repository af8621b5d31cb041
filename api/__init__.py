"""Speculative decoding for PyTorch: exact, in lockstep across ranks, and fast.

Names load on first use, so that embedding the sampler does not import transformers, and
`specstep --help` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specstep.core import Feed as Feed
    from specstep.core import GuidedDecodingParams as GuidedDecodingParams
    from specstep.core import LlmRequest as LlmRequest
    from specstep.core import Logprob as Logprob
    from specstep.core import ModelLoadError as ModelLoadError
    from specstep.core import RankError as RankError
    from specstep.core import RequestError as RequestError
    from specstep.core import SamplingParams as SamplingParams
    from specstep.core import ScheduledRequests as ScheduledRequests
    from specstep.core import SpecstepError as SpecstepError
    from specstep.drafter import Drafter as Drafter
    from specstep.drafter import ModelDrafter as ModelDrafter
    from specstep.drafter import NGramDrafter as NGramDrafter
    from specstep.executor import PyExecutor as PyExecutor
    from specstep.grammar import GrammarCompiler as GrammarCompiler
    from specstep.llm import LLM as LLM
    from specstep.models import ModelEngine as ModelEngine
    from specstep.outputs import CompletionOutput as CompletionOutput
    from specstep.outputs import RequestOutput as RequestOutput
    from specstep.sampler import TorchSampler as TorchSampler
    from specstep.speculative_config import DraftTargetDecodingConfig as DraftTargetDecodingConfig
    from specstep.speculative_config import KvCacheConfig as KvCacheConfig
    from specstep.speculative_config import NGramDecodingConfig as NGramDecodingConfig

_MODULE_OF = {
    "CompletionOutput": "outputs",
    "DraftTargetDecodingConfig": "speculative_config",
    "Drafter": "drafter",
    "Feed": "core",
    "GrammarCompiler": "grammar",
    "GuidedDecodingParams": "core",
    "KvCacheConfig": "speculative_config",
    "LLM": "llm",
    "LlmRequest": "core",
    "Logprob": "core",
    "ModelDrafter": "drafter",
    "ModelEngine": "models",
    "ModelLoadError": "core",
    "NGramDecodingConfig": "speculative_config",
    "NGramDrafter": "drafter",
    "PyExecutor": "executor",
    "RankError": "core",
    "RequestError": "core",
    "RequestOutput": "outputs",
    "SamplingParams": "core",
    "ScheduledRequests": "core",
    "SpecstepError": "core",
    "TorchSampler": "sampler",
}

__all__ = list(_MODULE_OF)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
