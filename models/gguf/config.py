"""Words a GGUF file's settings as transformers' `config.json` and `generation_config.json`."""

from collections.abc import Mapping
from typing import Any

from gguf import LlamaFileType

from specstep.core.validation import check_float
from specstep.models.gguf.header import Header
from specstep.models.gguf.tensors import ROPE_FACTORS, read_tensor
from specstep.ops.formats import dense

# llama.cpp runs Mistral and Mixtral as "llama".
_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_COUNTS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# Like llama.cpp, we pass over `yarn_attn_factor`. Its converter writes two settings there: one that
# replaces YaRN's gain, and one that transformers does not read, as in DeepSeek-R1-0528-Qwen3-8B.
_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}
# Settings that would change the result, with the values at which they do not.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.scale": (0,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_config(header: Header) -> dict[str, Any]:
    """Describes the model. Raises `ValueError` if it lacks a setting, or is of another kind."""
    if (kind := header.settings.get("general.type", "model")) != "model":
        raise ValueError(f"it is a GGUF file of the type {kind!r}, not a model")
    name = header.settings.get("general.architecture")
    if not isinstance(name, str) or name not in _FAMILIES:
        raise ValueError(
            f"the GGUF architecture {name!r} is not supported, only {', '.join(_FAMILIES)}; "
            "use the model in transformers' format"
        )
    own, places = _under(header.settings, f"{name}."), header.places
    for key, neutral in _NEUTRAL.items():
        if own.get(key, neutral[0]) not in neutral:
            raise ValueError(f"{name}.{key} = {own[key]!r:.40} is not supported")
    if "token_embd.weight" not in places:
        raise ValueError("it lacks the tensor token_embd.weight")

    def count(key: str, default: Any = None) -> Any:
        value = own.get(key, default)
        if type(value) is not int or value < 1:
            raise ValueError(f"{name}.{key} must be a positive integer, not {value!r:.40}")
        return value

    config = {ours: count(key) for ours, key in _COUNTS.items()}
    heads, eps = config["num_attention_heads"], "attention.layer_norm_rms_epsilon"
    head_dim = count("attention.key_length", config["hidden_size"] // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if count(key, head_dim) != head_dim:
            raise ValueError(f"{name}.{key} is not that of a head, which is not supported")
    config |= {
        "model_type": _FAMILIES[name],
        "vocab_size": places["token_embd.weight"].shape[0],
        "num_key_value_heads": count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": check_float(f"{name}.{eps}", own.get(eps), 0),
        "rope_parameters": _rope(header, _under(own, "rope."), config["max_position_embeddings"]),
        "tie_word_embeddings": "output.weight" not in places,
        "attention_bias": "blk.0.attn_output.bias" in places,
        "mlp_bias": "blk.0.ffn_down.bias" in places,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if name == "qwen3moe":
        size = count("expert_feed_forward_length")
        experts = {"num_experts": count("expert_count"), "moe_intermediate_size": size}
        config |= experts | {"norm_topk_prob": True}
    elif name == "llama" and own.get("expert_count"):
        experts = {"num_local_experts": count("expert_count")}
        config |= experts | {"model_type": "mixtral", "sliding_window": None}
    else:
        return config
    return config | {"num_experts_per_tok": count("expert_used_count")}


def read_file_type(settings: Mapping[str, Any]) -> str | None:
    """Names the mix of types that the file says it has, such as `Q4_K_M`."""
    stated = (kind.name for kind in LlamaFileType if kind == settings.get("general.file_type"))
    return next((name.removeprefix("MOSTLY_") for name in stated if "MOSTLY_" in name), None)


def read_sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sampling values that the file recommends."""
    given = _under(settings, "general.sampling.")
    numbers = {ours: given.get(key) for ours, key in _SAMPLING.items()}
    # They are stored as float32, in which 0.6 is 0.6000000238.
    values = {key: round(v, 6) for key, v in numbers.items() if isinstance(v, int | float)}
    return values | {"do_sample": True} if values.get("temperature") else values


def _under(settings: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in settings.items() if key.startswith(prefix)}


def _rope(header: Header, own: Mapping[str, Any], context: int) -> dict[str, Any]:
    scaling = _under(own, "scaling.")
    kind, factor = scaling.get("type", "linear"), scaling.get("factor", own.get("scale_linear"))
    rope = {"rope_type": "default", "rope_theta": own.get("freq_base", 10000.0)}
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"the rotary scaling {kind!r:.40} is not supported")
    if kind != "none" and factor not in (None, 0, 1):
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = context
        rope |= {ours: scaling[key] for ours, key in _YARN.items() if key in scaling}
    if ROPE_FACTORS not in header.places:
        return rope
    if rope["rope_type"] != "default":
        raise ValueError(f"{ROPE_FACTORS} together with {kind} scaling is not supported")
    # Llama 3's scaling is stored as a divisor for each frequency. That is LongRoPE with one list.
    divisors = dense(read_tensor(header.places[ROPE_FACTORS])).flatten().tolist()
    return rope | {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }
