"""Tells a draft head from a whole model, and opens its tensors."""

import hashlib
import json
import pickle
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from specstep.models import refusals
from specstep.models.architecture import Architecture, NotNativeError
from specstep.models.files import CONFIG, ModelFiles, one_line
from specstep.models.weights import (
    INDEX_FILE,
    PICKLE_FILES,
    SINGLE_FILE,
    SafetensorsWeights,
    digest_tensor,
)

# EAGLE-1's config is that of a Llama with few layers, and only its tensors tell.
_MAX_EAGLE_LAYERS = 2
_MASK_FILE = "mask_embedding.pt"


class StoredHead:
    """A head's files.

    Attributes:
        kind: `"eagle3"`, `"eagle"`, `"dflash"` or `"dspark"`.
        config: The content of `config.json`.
    """

    def __init__(self, files: ModelFiles, config: dict[str, Any], kind: str) -> None:
        self.files, self.name, self.config, self.kind = files, files.name, config, kind

    @classmethod
    def find(cls, files: ModelFiles) -> Self | None:
        """Returns the head that these files hold, or `None` if they hold something else."""
        config = files.read_json(CONFIG) or {}
        kind = refusals.head_kind(config)
        is_shallow = config.get("num_hidden_layers") in range(1, _MAX_EAGLE_LAYERS + 1)
        if kind not in ("eagle", "dflash", "dspark") and not (kind is None and is_shallow):
            return None
        head = cls(files, config, kind or "eagle")
        if reason := refusals.for_quantisation(config):
            raise files.error(reason)
        if kind in ("dflash", "dspark") and files.find(_MASK_FILE):
            raise files.error(f"a head with a {_MASK_FILE} is not supported")
        if kind in (None, "eagle"):
            if not any(map(files.find, (SINGLE_FILE, INDEX_FILE, PICKLE_FILES[0]))) and not kind:
                return None
            names = {name.removeprefix("model.") for name in head.weights}
            if any(name.endswith(".hidden_norm.weight") for name in names):
                head.kind = "eagle3"
            elif kind is None and "fc.weight" not in names:
                return None
        return head

    @cached_property
    def weights(self) -> Mapping[str, Tensor]:
        """The tensors by name. Of a pickle, nothing but tensors is ever built."""
        files = self.files
        path = (
            None if any(map(files.find, (SINGLE_FILE, INDEX_FILE))) else files.find(PICKLE_FILES[0])
        )
        if path is None:
            return SafetensorsWeights(files, may_be_head=True)
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise files.error(f"{path.name} holds more than tensors, or is damaged") from error
        except Exception as error:  # A cut or foreign file fails in many ways.
            raise files.error(f"{path.name} cannot be read: {one_line(error)}") from error
        is_flat = isinstance(tensors, dict) and all(
            isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in tensors.items()
        )
        if not is_flat:
            raise files.error(f"{path.name} does not hold tensors by name")
        return {name: tensor.detach() for name, tensor in tensors.items()}

    @property
    def fingerprint(self) -> str:
        """A hash of the configuration and of every tensor."""
        content = [self.config, {name: digest_tensor(t) for name, t in self.weights.items()}]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]

    @property
    def layer_config(self) -> dict[str, Any]:
        """The part of the config that describes the head's own layers."""
        nested = self.config.get("transformer_layer_config") or self.config.get("model")
        return nested if isinstance(nested, dict) else self.config

    def architecture(self) -> Architecture:
        """Reads the shape of the head's layers, or raises `ValueError`."""
        config = self.layer_config
        has_norms = any(name.endswith("self_attn.q_norm.weight") for name in self.weights)
        has_biases = any(name.endswith("q_proj.bias") for name in self.weights)
        has_output_bias = any(name.endswith("o_proj.bias") for name in self.weights)
        # Heads name their family loosely, so their tensors say which of the variations they are.
        family = (
            "qwen3" if has_norms else "qwen2" if has_biases and not has_output_bias else "mistral"
        )
        is_llama = family == "mistral" and not config.get("sliding_window")
        values = {"sliding_window": None, "num_key_value_heads": None, **config}
        values |= {"model_type": "llama" if is_llama else family, "attention_bias": has_output_bias}
        if "sliding_attention" in (config.get("layer_types") or ()):
            values["use_sliding_window"] = True
        elif config.get("use_sliding_window") is False:
            values["sliding_window"] = None
        try:
            return Architecture.of_layers(values)
        except NotNativeError as error:
            raise ValueError(f"a head cannot have {error}") from None
