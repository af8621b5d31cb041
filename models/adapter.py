"""A LoRA adapter as peft saves it, and its merging into one tensor at a time."""

import math
import os
import re
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from specstep.core.validation import check_float
from specstep.models.files import ModelFiles
from specstep.models.weights import SafetensorsWeights, digest_weights
from specstep.ops.formats import Matrix, dense

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Each of these makes the adapter more than a sum with the model's matrices.
_UNMERGED_SETTINGS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# The other ways to start an adapter change the model that it is trained on.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica")
_FACTOR = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")
_LINEAR, _EMBEDDING = {"lora_A", "lora_B"}, {"lora_embedding_A", "lora_embedding_B"}
_MAGNITUDE = "lora_magnitude_vector"
_WEIGHTS_AT_ONCE = 2**20


class Adapter:
    """Changes tensors by their names in a transformers model.

    Attributes:
        folder: Where its files are.
        targets: The names of the tensors that it changes.

    Raises:
        ModelLoadError: It cannot be read, or is of a kind that cannot be merged.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._files = files = ModelFiles(name)
        if files.gguf or (settings := files.read_json(_CONFIG)) is None:
            raise files.error(f"it has no {_CONFIG}, so it is not an adapter as peft saves it")
        self.folder, self._settings = files.folder, settings
        self._check_kind()
        if (path := files.find(_WEIGHTS)) is None:
            raise files.error(f"found no {_WEIGHTS}; a pickled adapter is not read")
        self._tensors = SafetensorsWeights(files, shards=[path], may_be_head=True)
        self._whole: dict[str, str] = {}
        self._factors: dict[str, dict[str, str]] = {}
        for stored in self._tensors:
            own = stored.removeprefix(_PREFIX)
            if factor := _FACTOR.fullmatch(own):
                self._factors.setdefault(f"{factor[1]}.weight", {})[factor[2]] = stored
            else:  # From `modules_to_save`, or a bias or an embedding that was trained too.
                self._whole[own.replace(".base_layer.", ".")] = stored
        self.targets = self._whole.keys() | self._factors.keys()
        if not self.targets:
            raise files.error(f"{_WEIGHTS} holds no tensors")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that merging depends on."""
        scaling = [self._settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return digest_weights(self._tensors, scaling)

    def check_targets(self, names: Collection[str]) -> None:
        """Raises `ModelLoadError` if it changes a tensor that is not among these."""
        if absent := self.targets - set(names):
            raise self._files.error(f"it adapts {min(absent)}, which the model does not have")

    def merge(self, name: str, base: Matrix, *, transposed: bool = False) -> Tensor:
        """Returns the adapted tensor. `base` is `[inputs, outputs]` if `transposed`."""
        dtype, shape = base.dtype, base.shape
        tensor = self._tensors[self._whole[name]] if name in self._whole else dense(base)
        if tensor.shape != shape:
            raise self._misfit(name, f"holds it as {list(tensor.shape)}", shape)
        if name not in self._factors:
            return tensor.to(dtype)
        parts = {key: self._tensors[stored].double() for key, stored in self._factors[name].items()}
        expected = _LINEAR | {_MAGNITUDE} if self._settings.get("use_dora") else _LINEAR
        is_embedding = parts.keys() == _EMBEDDING and expected == _LINEAR
        if not (is_embedding or parts.keys() == expected):
            raise self._files.error(
                f"it has {', '.join(sorted(parts))} for {name}, which is not supported"
            )
        down, up = (parts[key] for key in sorted(_EMBEDDING if is_embedding else _LINEAR))
        merged = torch.empty(shape, dtype=dtype)
        old, new = (tensor.t(), merged.t()) if transposed or is_embedding else (tensor, merged)
        lengths = parts[_MAGNITUDE].reshape(-1, 1) if _MAGNITUDE in parts else None
        rank = len(down) if down.dim() == 2 else 0
        fits = (
            rank
            and old.dim() == 2
            and (up.shape, down.shape[1]) == ((len(old), rank), old.shape[1])
        )
        if not fits or (lengths is not None and len(lengths) != len(old)):
            raise self._misfit(name, f"has {list(up.shape)} times {list(down.shape)}", shape)
        scale = self._scale(name.removesuffix(".weight"), rank)
        step = max(_WEIGHTS_AT_ONCE // old.shape[1], 1)
        for first in range(0, len(old), step):
            rows = slice(first, first + step)
            # In float64, the order of a sum does not reach the bits that are kept.
            summed = torch.addmm(old[rows].cpu().double(), up[rows], down, alpha=scale)
            if lengths is not None:
                summed *= lengths[rows] / summed.norm(dim=1, keepdim=True)
            new[rows] = summed
        return merged

    def _scale(self, module: str, rank: int) -> float:
        """The rank is that of the tensors, which already follow any `rank_pattern`."""
        settings = self._settings
        try:
            patterns = (settings.get("alpha_pattern") or {}).items()
            fitting = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            alpha = check_float("lora_alpha", next(fitting, settings.get("lora_alpha", 8)))
        except (re.error, AttributeError, ValueError) as error:
            raise self._files.error(f"the alphas in {_CONFIG} are malformed: {error}") from error
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    def _check_kind(self) -> None:
        settings, advice = self._settings, "merge it with peft, and load the result as the model"
        if (kind := settings.get("peft_type", "LORA")) != "LORA":
            raise self._files.error(f"its peft_type is {kind!r}, not 'LORA'; {advice}")
        if key := next(filter(settings.get, _UNMERGED_SETTINGS), None):
            raise self._files.error(f"its setting {key} is not supported; {advice}")
        if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise self._files.error(f"init_lora_weights={start!r} changes the base model; {advice}")

    def _misfit(self, name: str, what: str, shape: torch.Size) -> Exception:
        return self._files.error(
            f"the model's {name} is {list(shape)}, but the adapter {what}; "
            "it was made for another model, or for a resized vocabulary"
        )
