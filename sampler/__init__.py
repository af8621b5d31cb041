"""Filters, draws and the verification of drafts."""

from specstep.ops.sampling.interface import PLACEHOLDER_TOKEN_ID, DraftSample
from specstep.sampler.functional import (
    get_rejected_indices,
    sample,
    sample_rejected,
    top_k_sampling_batch,
    top_p_sampling_batch,
)
from specstep.sampler.metadata import SamplingMetadata, SpecDecodeMetadata
from specstep.sampler.rejection_sampler import RejectionSampler
from specstep.sampler.state import SampleState
from specstep.sampler.strategy import request_strategy
from specstep.sampler.torch_sampler import TorchSampler

__all__ = [
    "PLACEHOLDER_TOKEN_ID",
    "DraftSample",
    "RejectionSampler",
    "SampleState",
    "SamplingMetadata",
    "SpecDecodeMetadata",
    "TorchSampler",
    "get_rejected_indices",
    "request_strategy",
    "sample",
    "sample_rejected",
    "top_k_sampling_batch",
    "top_p_sampling_batch",
]
