"""Lets TensorRT-LLM's PyTorch executor use specstep's drafters and sampler.

Written for its release 1.4.0rc1 and tested with stand-ins: see `docs/tensorrt-llm.md`.
"""

from specstep.trtllm.drafter import TrtllmDrafter
from specstep.trtllm.sampler import TrtllmSampler

__all__ = ["TrtllmDrafter", "TrtllmSampler"]
