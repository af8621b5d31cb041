"""TensorRT-LLM's settings for its runtime: the cache, CUDA graphs, and the rest."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specstep.core.arguments import OtherArguments
from specstep.core.validation import bad_value, check_choice, check_int
from specstep.settings import Settings

_SPLIT = "a model is split by tensor_parallel_size"
_CACHE_TYPE = "the cache's type follows the weights and the device"
_WHOLE_ATTENTION = "attention is as the model's config says"
_LORA = "give one adapter, which is merged at load, as LLM(adapter=...)"

LLM_ARGUMENTS = OtherArguments(
    tuning="""
        allreduce_strategy attention_dp_config attn_backend batch_wait_max_tokens_ratio
        batch_wait_timeout_iters batch_wait_timeout_ms disable_flashinfer_sampling
        disable_overlap_scheduler enable_attention_dp enable_autotuner enable_chunked_prefill
        enable_iter_perf_stats enable_iter_req_stats enable_layerwise_nvtx_marker
        enable_lm_head_tp_in_adp enable_min_latency enable_tqdm enable_trtllm_sampler
        garbage_collection_gen0_threshold gather_generation_logits gpus_per_node
        guided_decoding_backend moe_backend moe_cluster_parallel_size moe_config
        moe_expert_parallel_size moe_tensor_parallel_size num_postprocess_workers orchestrator_type
        print_iter_log sampler_type scheduler_config sleep_config torch_compile_config
    """.split(),  # noqa: SIM905
    refused={
        "attn_backend": (("TRTLLM", "VANILLA", "FLASHINFER"), _WHOLE_ATTENTION),
        "sparse_attention_config": ((), _WHOLE_ATTENTION),
        "pipeline_parallel_size": ((1,), _SPLIT),
        "context_parallel_size": ((1,), _SPLIT),
        "max_beam_width": ((1,), "there is no beam search"),
        "max_input_len": ((), "max_seq_len limits the prompt and the output together"),
        "kv_cache_dtype": (("auto",), _CACHE_TYPE),
        "load_format": (("auto", "AUTO"), "the weights are always the checkpoint's"),
        "quant_config": ((), "use quantization, or a checkpoint that is stored quantised"),
        "force_dynamic_quantization": ((False,), "use quantization"),
        "enable_lora": ((False,), _LORA),
        "lora_config": ((), _LORA),
        "batched_logits_processor": ((), "use SamplingParams(logits_processor=...)"),
        "skip_tokenizer_init": ((False,), "a model's tokenizer is loaded if it has one"),
        "tokenizer_mode": (("auto",), "load the tokenizer yourself, and pass it as tokenizer"),
        "tokenizer_revision": ((), "load the tokenizer yourself, and pass it as tokenizer"),
    },
)
GENERATE_ARGUMENTS = OtherArguments(("use_tqdm",), {"lora_request": ((), _LORA)}, logging.INFO)
_CACHE_FIELDS = OtherArguments(
    tuning=("tokens_per_block", "host_cache_size", "enable_partial_reuse", "copy_on_partial_reuse"),
    refused={
        "dtype": (("auto",), _CACHE_TYPE),
        "mamba_ssm_cache_dtype": (("auto",), _CACHE_TYPE),
        "max_attention_window": ((), _WHOLE_ATTENTION),
        "sink_token_length": ((0,), _WHOLE_ATTENTION),
    },
)
_GRAPH_FIELDS = OtherArguments(("batch_sizes", "max_batch_size", "enable_padding"))


@_CACHE_FIELDS
@dataclass(frozen=True, kw_only=True)
class KvCacheConfig:
    """The KV cache's settings.

    Attributes:
        enable_block_reuse: False turns `enable_prefix_caching` off.
        max_tokens: Sets `kv_cache_tokens`.
        free_gpu_memory_fraction: The most of the device's free memory, a CPU's too, that the
            caches may take. With `max_tokens`, the lower limit holds.
    """

    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float | None = None


@OtherArguments(("padding_enabled",))
@dataclass(frozen=True, kw_only=True)
class CudaGraphConfig:
    """Leaves CUDA graphs on, as they are by default; `cuda_graph_config=None` turns them off.

    specstep chooses the graphs' sizes and always pads to them, so the fields are only logged.
    """

    batch_sizes: Sequence[int] | None = None
    max_batch_size: int | None = None
    enable_padding: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.batch_sizes, Sequence | None):
            raise bad_value("batch_sizes", self.batch_sizes, "a list of sizes")
        for size in self.batch_sizes or ():
            check_int("each of batch_sizes", size, 1)
        check_int("max_batch_size", self.max_batch_size or 0)
        check_choice("enable_padding", self.enable_padding, (None, False, True))


def apply_runtime_configs(settings: Settings, cache: Any, graphs: Any) -> Settings:
    """Folds in configs, ours or TensorRT-LLM's, which are known by their attributes alone."""
    if graphs is not None and not hasattr(graphs, "batch_sizes"):
        raise bad_value("cuda_graph_config", graphs, "a CudaGraphConfig or None")
    _GRAPH_FIELDS.check_attributes(graphs)
    changes = {} if cache is None else _cache_settings(cache, settings)
    return dataclasses.replace(settings, cuda_graphs=graphs is not None, **changes)


def _cache_settings(config: Any, settings: Settings) -> dict[str, Any]:
    if not (hasattr(config, "enable_block_reuse") and hasattr(config, "max_tokens")):
        raise bad_value("kv_cache_config", config, "a KvCacheConfig")
    _CACHE_FIELDS.check_attributes(config)
    if config.max_tokens is not None and settings.kv_cache_tokens is not None:
        raise ValueError("give either kv_cache_config.max_tokens or kv_cache_tokens, not both")
    size = settings.kv_cache_tokens if config.max_tokens is None else config.max_tokens
    fraction = getattr(config, "free_gpu_memory_fraction", None)
    if fraction is not None and not (type(fraction) in (int, float) and 0 < fraction <= 1):
        raise bad_value("free_gpu_memory_fraction", fraction, "above 0 and at most 1")
    return {
        "cache_fraction": fraction,
        "enable_prefix_caching": settings.enable_prefix_caching and config.enable_block_reuse,
        "kv_cache_tokens": size,
    }
