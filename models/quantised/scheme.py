"""Reads how a checkpoint was quantised, and refuses the ways that the formats cannot hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specstep.models import refusals
from specstep.models.files import ModelFiles

_MODELOPT_FILE = "hf_quant_config.json"
# AutoGPTQ and AutoAWQ once kept their settings out of config.json.
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT_KINDS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_BLOCK = 128


@dataclass(frozen=True)
class Scheme:
    """What a layer's tensors do not say of themselves.

    Attributes:
        name: For people.
        layout: `"awq"`, `"gptq"`, `"gptq_v2"`, or `"scaled"` for a `weight` beside its scales.
        group_sizes: The inputs that may share a scale. They decide where a last group is short.
        block_rows: The same for outputs.
    """

    name: str
    layout: str
    group_sizes: tuple[int, ...] = ()
    block_rows: tuple[int, ...] = ()


def read_scheme(files: ModelFiles, config: Mapping[str, Any]) -> Scheme | None:
    """Returns `None` for weights that are not quantised.

    Raises:
        ModelLoadError: They are, in a way that is not supported.
    """
    settings = refusals.quantisation_settings(config) or _from_own_file(files)
    if not settings:
        return None
    try:
        # Some versions of ModelOpt name themselves under the second key.
        method = str(settings.get("quant_method") or settings.get("quant_library", "")).lower()
        if method not in _READERS:
            raise _UnsupportedError(method or "its config names no quant_method")
        return _READERS[method](settings)
    except _UnsupportedError as error:
        raise files.error(refusals.quantised(error)) from None
    except (AttributeError, TypeError, KeyError) as error:
        raise files.error(f"its quantization_config is malformed: {error!r}") from error


class _UnsupportedError(Exception):
    pass


def _from_own_file(files: ModelFiles) -> dict[str, Any] | None:
    content = files.read_json(_MODELOPT_FILE) or {}
    settings = content.get("quantization", content)
    if isinstance(settings, dict) and settings.get("quant_algo"):
        return settings | {"quant_method": "modelopt"}
    for filename, method in _OLDER_FILES.items():
        if filename in files.names() and (settings := files.read_json(filename)):
            return {"quant_method": method} | settings
    return None


def _sizes(*values: Any) -> tuple[int, ...]:
    return tuple(int(v) for v in values if type(v) in (int, float) and v > 0 and v % 1 == 0)


def _awq(settings: Mapping[str, Any]) -> Scheme:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits", settings.get("w_bit", 4))
    if version != "gemm" or bits != 4:
        raise _UnsupportedError(f"AWQ's {version} with {bits!r} bits")
    return Scheme("AWQ", "awq", _sizes(settings.get("group_size"), settings.get("q_group_size")))


def _gptq(settings: Mapping[str, Any]) -> Scheme:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    layout = "marlin" if settings.get("is_marlin_format") else layout
    if layout not in ("gptq", "gptq_v2") or settings.get("bits", 4) not in (4, 8):
        raise _UnsupportedError(f"{layout} with {settings.get('bits')!r} bits")
    if key := next(filter(settings.get, ("rotation", "adapter")), None):
        raise _UnsupportedError(f"GPTQ with the setting {key}")
    return Scheme("GPTQ", layout, _sizes(settings.get("group_size")))


def _fp8(settings: Mapping[str, Any]) -> Scheme:
    block = _sizes(*settings.get("weight_block_size") or ())
    return Scheme("FP8", "scaled", block[1:], block[:1])


def _modelopt(settings: Mapping[str, Any]) -> Scheme:
    kind = str(settings.get("quantization", settings).get("quant_algo")).upper()
    if kind not in _MODELOPT_KINDS:
        raise _UnsupportedError(f"ModelOpt's {kind}")
    return Scheme("FP8", "scaled", (_BLOCK,), (_BLOCK,))


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    if settings.get("transform_config"):
        raise _UnsupportedError("compressed-tensors with a transform_config")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _UnsupportedError(f"compressed-tensors' {sparse}")
    sizes: list[Any] = []
    rows: list[Any] = []
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        layout, bits = group.get("format") or settings.get("format"), weights.get("num_bits", 8)
        is_known = bits == 8 or (bits == 4 and weights.get("type", "int") == "int")
        if layout not in _COMPRESSED_FORMATS or not is_known:
            raise _UnsupportedError(f"compressed-tensors' {layout} with {bits!r} bits")
        block = _sizes(*weights.get("block_structure") or ())
        sizes += [weights.get("group_size"), *block[1:]]
        rows += block[:1]
    return Scheme("compressed-tensors", "scaled", _sizes(*sizes), _sizes(*rows))


_READERS = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
