"""Requests, their options, errors and the communicator."""

from specstep.core.errors import ModelLoadError, RankError, RequestError, SpecstepError
from specstep.core.feed import Feed
from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.core.results import Logprob
from specstep.core.sampling_params import GuidedDecodingParams, SamplingParams

__all__ = [
    "Feed",
    "GuidedDecodingParams",
    "LlmRequest",
    "Logprob",
    "ModelLoadError",
    "RankError",
    "RequestError",
    "SamplingParams",
    "ScheduledRequests",
    "SpecstepError",
]
