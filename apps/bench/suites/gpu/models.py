"""Random models in real shapes, of which the target and the draft often agree."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specstep.apps.bench.checkpoints import write_random_head
from specstep.models.decoder_weights import EMBEDDING, HEAD
from specstep.models.heads.engine import HeadEngine
from specstep.models.heads.loading import load_head
from specstep.models.loaded_model import open_model
from specstep.models.loading import EngineOptions, random_engine
from specstep.models.native_engine import NativeEngine
from specstep.models.weights import RandomWeights

_LLAMA_3: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
TARGET = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
DRAFT = _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
# What is left of each layer's output. It is all that the two models differ by.
_LAYERS_SHARE = 0.045


class AgreeingWeights(RandomWeights):
    """Repeats the draft's embedding and output layer across any width, under faint layers.

    The layers cost what a real model's do, but add only some noise to a shared table of bigrams.
    """

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """See `WeightSource.read`."""
        if name not in (f"{EMBEDDING}.weight", f"{HEAD}.weight"):
            is_output = name.endswith(("o_proj.weight", "down_proj.weight"))
            values = super().read(name, shape)
            return values.mul_(_LAYERS_SHARE) if is_output else values
        width = DRAFT["hidden_size"]
        copies = shape[1] // width
        scale = width**0.5 if name.startswith(EMBEDDING) else 1 / copies
        return super().read(name, (shape[0], width)).mul_(scale).repeat(1, copies)


def load(config: Mapping[str, Any], options: EngineOptions, **changes: Any) -> NativeEngine:
    """Builds `TARGET` or `DRAFT`, with changes to the options."""
    weights = AgreeingWeights(options.device, torch.bfloat16, 0)
    return random_engine(config, replace(options, **changes), weights=weights)


def load_random_head(target: NativeEngine, options: EngineOptions) -> HeadEngine:
    """Builds an EAGLE-3 head for `TARGET`, whose drafts are never right."""
    with tempfile.TemporaryDirectory() as folder:
        write_random_head(TARGET, Path(folder))
        head: Any = open_model(folder, may_be_head=True)
        return load_head(head, target, options, None)
