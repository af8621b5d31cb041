"""Recognises what neither back end can run as it was meant, and says what it is."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from specstep.models.gguf.names import listed, models_among

_ADVICE = 'use the original ones with quantization="int8" or "int4"'
QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_SCALES = re.compile(
    r"(^|[._])((weight|input|output|k|v|kv)_scale(_2|_inv)?|pre_quant_scale|scales|SCB|absmax"
    r"|qweight|qzeros|weight_packed|_?amax)$"
)
# What transformers once saved and now computes, and heads that leave the logits as they are.
_HARMLESS = re.compile(
    r"(^|\.)(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask)$"
    r"|\.(attn|attention)\.bias$|(^|\.)(mtp|mtp_layers|v_head|multiple_choice_head)\."
)
_OTHER_SENSES = re.compile(r"vision|visual|image|audio|speech|multi_?modal|projector")
_HEADS = {"dspark": "a DSpark", "dflash": "a DFlash", "eagle": "an EAGLE"}
_OTHER_HEADS = {
    "peagle": "a P-EAGLE",
    "mtpdraftmodel": "speculators' MTP",
    "xpress": "an XPress",
    "medusa": "a Medusa",
    "speculator": "a speculator's",
}
_OTHER_FORMATS = {
    r"^consolidated.*\.(safetensors|pth)$": "it is stored as consolidated weights with params.json",
    r"\.onnx$": "it is stored as ONNX, which is not supported",
}
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_MERGE = "merge it into its base model with peft's merge_and_unload() and save that in a new folder"


def quantised(kind: object) -> str:
    """Words the refusal of weights that are quantised in a way that cannot be read."""
    return f"its weights are stored quantised in a form that is not supported ({kind}); {_ADVICE}"


def quantised_object(kind: object) -> str:
    """Words the refusal of a model object with quantised weights."""
    return f"a model object's weights cannot be stored quantised ({kind}); give its name or folder"


def adapter(settings: Mapping[str, Any], *, has_base: bool) -> str:
    """Words the refusal of a PEFT adapter, given its `adapter_config.json`."""
    kind = settings.get("peft_type", "LORA")
    what = "a LoRA adapter" if kind == "LORA" else f"a PEFT adapter ({kind})"
    if has_base:
        advice = "name this folder as adapter= too" if kind == "LORA" else _MERGE
        return f"{what} is saved beside the model, and would be ignored; {advice}"
    advice = "give it as adapter=, and its base as the model" if kind == "LORA" else _MERGE
    return f"it is {what}, not a whole model; {advice}"


def for_files(filenames: Collection[str]) -> str | None:
    """Says what some files hold, given that they are not a model in transformers' format."""
    if any(name in filenames for name in _ADAPTER_FILES):
        return adapter({}, has_base=False)
    if models := models_among(filenames):
        return f"it holds GGUF files; name one after a colon, as in NAME:Q4_K_M ({listed(models)})"
    for pattern, reason in _OTHER_FORMATS.items():
        if any(re.search(pattern, name, re.IGNORECASE) for name in filenames):
            return f"{reason}; use the model in transformers' format, with safetensors weights"
    return None


def for_config(config: Mapping[str, Any]) -> str | None:
    """Returns why a model with this `config.json` cannot run, if it cannot."""
    if kind := head_kind(config):
        return _draft_head(kind)
    for part in _parts(config):
        if part.get("is_causal") not in (True, None):
            return "its config sets is_causal to false, so it is not a causal language model"
        if _loses_rope_theta(part):
            return (
                "its config has both rope_scaling and rope_parameters, and the first would hide "
                "the rope_theta of the second; move all the values into rope_parameters"
            )
    return None


def quantisation_settings(config: Mapping[str, Any]) -> Any:
    """Returns what a config says of how its weights are stored quantised, if anything."""
    found = (part.get(key) for part in _parts(config) for key in QUANTISATION_KEYS)
    return next(filter(None, found), None)


def _parts(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    nested = config.get("text_config")
    return [config, nested] if isinstance(nested, dict) else [config]


def for_tensors(names: Collection[str]) -> str | None:
    """Recognises a draft head whose config is that of an ordinary model."""
    stems = {name.removeprefix("model.").split(".")[0] for name in names}
    if stems & {"midlayer", "d2t"} or {"fc", "layers"} <= stems:
        return _draft_head("dflash" if "hidden_norm" in stems else "eagle")
    return None


def for_unused(names: Iterable[str], config: Mapping[str, Any]) -> str | None:
    """Returns why a model cannot run without these stored tensors, if any of them matters."""
    unused = sorted(name for name in names if not is_passed_over(name, config))
    if not unused:
        return None
    if reason := _telling_tensor(unused):
        return reason
    others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
    return (
        f"its weights hold the tensor {unused[0]}{others}, which would be left unused: "
        "its config describes fewer layers or other parts"
    )


def is_passed_over(name: str, config: Mapping[str, Any]) -> bool:
    """Says whether a model's text is the same without this tensor, for which it has no place."""
    is_other_sense = "text_config" in config and _OTHER_SENSES.search(name)
    return bool(_HARMLESS.search(name) or _is_mtp_layer(name, config) or is_other_sense)


def for_missing(name: str, stored: Collection[str]) -> str:
    """Says that a tensor is missing, or why, where the others give it away."""
    return _telling_tensor(sorted(stored)) or f"its weights lack the tensor {name}"


def _telling_tensor(names: Collection[str]) -> str | None:
    if scale := next(filter(_SCALES.search, names), None):
        return quantised(f"it has the tensor {scale}")
    if lora := next((name for name in names if re.search(r"\.lora_[AB]\.", name)), None):
        return f"its weights hold a LoRA adapter ({lora}); {_MERGE}"
    if "score.weight" in names:
        return "it is a classifier or a reward model (score.weight), not a causal language model"
    return None


def _draft_head(kind: str) -> str:
    if kind in _HEADS:
        return f"it is {_HEADS[kind]} draft head, so it can only be the draft of its target"
    return f"it is {_OTHER_HEADS[kind]} draft head of a kind that is not supported"


def head_kind(config: Mapping[str, Any]) -> str | None:
    """Says which kind of draft head a config describes, if any."""
    if "vision_config" in config:  # A family of vision models is called Eagle too.
        return None
    kinds = (config.get(key) for key in ("architectures", "model_type", "speculators_model_type"))
    keys = (key for key, value in config.items() if value)
    words = " ".join(map(str, (*kinds, *keys))).lower()
    # These name themselves after a kind that is supported, or share its keys.
    if match := re.search(r"\b(peagle|mtpdraftmodel|xpress)", words):
        return match[1]
    unnamed = "eagle" if "draft_vocab_size" in config else None
    return next((kind for kind in (*_HEADS, "medusa", "speculator") if kind in words), unnamed)


def _loses_rope_theta(config: Mapping[str, Any]) -> bool:
    older, newer = config.get("rope_scaling"), config.get("rope_parameters")
    if not (older and isinstance(older, dict) and isinstance(newer, dict)):
        return False
    used = older.get("rope_theta", config.get("rope_theta", 10000))
    return "rope_theta" not in older and newer.get("rope_theta", used) != used


def is_mtp_tensor(name: str, config: Mapping[str, Any]) -> bool:
    """Says whether a tensor belongs to a model's multi-token prediction layers."""
    return bool(re.search(r"(^|\.)mtp(_layers)?\.", name)) or _is_mtp_layer(name, config)


def _is_mtp_layer(name: str, config: Mapping[str, Any]) -> bool:
    """Some families store their multi-token prediction layers after the model's own."""
    first, count = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    layer = re.search(r"layers\.(\d+)\.", name)
    if layer and isinstance(first, int) and isinstance(count, int):
        return first <= int(layer[1]) < first + count
    return False
