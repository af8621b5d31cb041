"""Tells a draft head from a whole model, and opens its tensors."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from specstep.core.validation import bad_value
from specstep.models import refusals
from specstep.models.architecture import Architecture, NotNativeError
from specstep.models.files import CONFIG, ModelFiles, one_line
from specstep.models.quantised.scheme import read_scheme
from specstep.models.weight_table import WeightTable
from specstep.models.weights import (
    INDEX_FILE,
    PICKLE_FILES,
    SINGLE_FILE,
    SafetensorsWeights,
    digest_weights,
)

# EAGLE-1's config is that of a Llama with few layers, and only its tensors tell.
_MAX_EAGLE_LAYERS = 4
_EMBEDDING, _OUTPUT = "embed_tokens.weight", "lm_head.weight"
_MASK_FILE = "mask_embedding.pt"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_OTHER_NAMES = {
    "midlayer.": "layers.0.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
}
_FOREIGN_PARTS = {".kv_b_proj.": "latent attention (MLA)", ".experts.": "a mixture of experts"}


class StoredHead:
    """A head's files.

    Attributes:
        kind: `"eagle3"`, `"eagle"`, `"dflash"` or `"dspark"`.
        config: The content of `config.json`.
        packing: Empty, since a head is never stored quantised.
    """

    def __init__(self, files: ModelFiles, config: dict[str, Any], kind: str) -> None:
        self.files, self.name, self.config, self.kind = files, files.name, config, kind
        self.packing: dict[str, Any] = {}

    @classmethod
    def find(cls, files: ModelFiles) -> Self | None:
        """Returns the head that these files hold, or `None` if they hold something else."""
        config = {} if files.gguf else files.read_json(CONFIG) or {}
        kind = refusals.head_kind(config)
        if kind not in ("eagle", "dflash", "dspark") and (kind or not _may_be_eagle(files, config)):
            return None
        if isinstance(wrapped := config.get("model"), dict):  # A copy that was converted for vLLM.
            config = wrapped | config
        head = cls(files, config, kind or "eagle")
        if scheme := read_scheme(files, config):
            if kind is None:
                return None
            raise files.error(refusals.quantised(f"a draft head in {scheme.name}"))
        if kind in ("dflash", "dspark") and files.find(_MASK_FILE):
            raise files.error(f"a head with a {_MASK_FILE} is not supported")
        if head.kind == "eagle":
            if any(name.endswith(".hidden_norm.weight") for name in head._stored_names()):
                head.kind = "eagle3"
            elif kind is None and "fc.weight" not in head._stored_names():
                return None
        return head

    @cached_property
    def weights(self) -> Mapping[str, Tensor]:
        """The tensors by name. EAGLE's have one spelling, whichever they are stored under."""
        if self.kind not in ("eagle", "eagle3"):
            return self._stored
        try:
            tensors = _in_usual_spelling(self._stored)
        except ValueError as error:
            raise self.files.error(str(error)) from None
        if self._is_tied():
            tensors[_OUTPUT] = tensors[_EMBEDDING]
        return tensors

    def complete(self, table: WeightTable) -> None:
        """Lets the table of this head, now loaded, take new tensors as these were stored."""
        table.passes_over = frozenset(self.weights).__contains__
        table.constants = {"d2t": self.weights["d2t"].clone()} if "d2t" in self.weights else {}
        if self.kind in ("eagle", "eagle3"):
            table.respell = _in_usual_spelling
        if self._is_tied() and (embedding := table.find(_EMBEDDING)):
            table.rename(lambda name: embedding if name == _OUTPUT else name)
            table.aliases[_OUTPUT] = embedding

    def _is_tied(self) -> bool:
        is_tied = self.kind == "eagle3" and self.layer_config.get("tie_word_embeddings")
        return bool(is_tied) and self._stored_names() & {_EMBEDDING, _OUTPUT} == {_EMBEDDING}

    @property
    def file_tensors(self) -> Mapping[str, Tensor]:
        """The same, under the name by which a `Checkpoint` gives what is to be hashed."""
        return self.weights

    def _stored_names(self) -> set[str]:
        return {name.removeprefix("model.") for name in self._stored}

    @cached_property
    def _stored(self) -> Mapping[str, Tensor]:
        files = self.files
        if any(map(files.find, (SINGLE_FILE, INDEX_FILE))) or not (paths := _find_pickles(files)):
            return SafetensorsWeights(files, may_be_head=True)
        return {name: tensor for path in paths for name, tensor in _unpickle(files, path).items()}

    @property
    def fingerprint(self) -> str:
        """A hash of the configuration and of every tensor."""
        return digest_weights(self.weights, self.config)

    @property
    def layer_config(self) -> dict[str, Any]:
        """The part of the config that describes the head's own layers."""
        nested = self.config.get("transformer_layer_config")
        return nested if isinstance(nested, dict) else self.config

    def architecture(self) -> Architecture:
        """Reads the shape of the head's layers, or raises `ValueError`.

        Heads name their family loosely, so their tensors say which norms and biases they have.
        """

        def has(part: str) -> bool:
            return any(part in name for name in self.weights)

        values = {key: value for key, value in self.layer_config.items() if value is not None}
        # Qwen3's are the only layers whose heads have a width of their own by default.
        defaults = {"head_dim": 128 if has("self_attn.q_norm.") else None}
        defaults["hidden_act"] = values.get("hidden_activation", "silu")
        values = defaults | values | _window_settings(values) | _rope_settings(values)
        try:
            if part := next(filter(has, _FOREIGN_PARTS), None):
                raise NotNativeError(_FOREIGN_PARTS[part])
            model = Architecture.of_layers(values | {"model_type": "qwen3"})
        except NotNativeError as error:
            raise ValueError(f"a head cannot have {error}") from None
        return replace(
            model,
            qk_norm=has("self_attn.q_norm."),
            qkv_bias=has("q_proj.bias"),
            output_bias=has("o_proj.bias"),
            mlp_bias=has("down_proj.bias"),
        )


def _may_be_eagle(files: ModelFiles, config: Mapping[str, Any]) -> bool:
    """Says whether the tensors beside an ordinary config are worth fetching, to find out."""
    depth = config.get("num_hidden_layers")
    if depth not in range(1, _MAX_EAGLE_LAYERS + 1):
        return False
    # On the hub, a tokenizer beside several layers marks a whole model.
    if depth != 1 and files.commit and any(map(files.find, _TOKENIZER_FILES)):
        return False
    return any(map(files.find, (SINGLE_FILE, INDEX_FILE, *PICKLE_FILES)))


def _find_pickles(files: ModelFiles) -> list[Path]:
    single, index_name = PICKLE_FILES
    if path := files.find(single):
        return [path]
    shard_of = (files.read_json(index_name) or {"weight_map": {}}).get("weight_map")
    if not (isinstance(shard_of, dict) and all(isinstance(s, str) for s in shard_of.values())):
        raise files.error(f"{index_name} has no weight_map from tensors to files")
    paths = []
    for filename in sorted(set(shard_of.values())):
        if (path := files.find(filename)) is None:
            raise files.error(f"{filename}, which {index_name} names, is missing")
        paths.append(path)
    return paths


def _unpickle(files: ModelFiles, path: Path) -> dict[str, Tensor]:
    """Reads a pickle, and builds nothing but tensors from it."""
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise files.error(f"{path.name} holds more than tensors, or is damaged") from error
    except Exception as error:  # A cut or foreign file fails in many ways.
        raise files.error(f"{path.name} cannot be read: {one_line(error)}") from error
    is_flat = isinstance(tensors, dict) and all(
        isinstance(name, str) and isinstance(t, Tensor) and t.layout == torch.strided and t.is_cpu
        for name, t in tensors.items()
    )
    if not is_flat:
        raise files.error(f"{path.name} does not hold dense tensors by name")
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _in_usual_spelling(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames and splits an EAGLE head's tensors."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        name = name.removeprefix("model.")
        for other, usual in _OTHER_NAMES.items():
            name = name.replace(other, usual)
        if name in tensors:
            raise ValueError(f"its weights hold {name} under two names")
        tensors[name] = tensor
    _split_fused(tensors)
    return tensors


def _split_fused(tensors: dict[str, Tensor]) -> None:
    """Replaces servers' `qkv_proj` and `gate_up_proj` with their parts, in place."""
    for name in [name for name, tensor in tensors.items() if tensor.dim()]:
        layer, rows = name.rsplit(".", 2)[0], len(tensors[name])
        output = tensors.get(f"{layer}.o_proj.weight")
        if ".gate_up_proj." in name:
            fused, parts, cuts = "gate_up", ["gate", "up"], [rows // 2]
        elif ".qkv_proj." in name and output is not None and output.dim() == 2:
            queries = output.shape[1]
            fused, parts, cuts = "qkv", ["q", "k", "v"], [queries, (queries + rows) // 2]
        else:
            continue
        names = [name.replace(fused, part) for part in parts]
        if tensors.keys().isdisjoint(names):
            tensors.update(zip(names, tensors.pop(name).tensor_split(cuts), strict=True))


def _window_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Only `layer_types` gives a head a window. Other such keys are left from its target's."""
    kinds, depth = config.get("layer_types"), config.get("num_hidden_layers")
    if isinstance(kinds, list) and isinstance(depth, int):
        kinds = kinds[:depth]
    window = config.get("sliding_window") if kinds else None
    return {"layer_types": kinds, "sliding_window": window, "use_sliding_window": True}


def _rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if isinstance(rope, dict):
        # speculators gives every layer the sliding layers' settings, where they have their own.
        rope = rope.get("sliding_attention", rope)
    if not isinstance(rope, dict):
        raise bad_value("rope_scaling or rope_parameters", rope, "an object")
    rope = {key: value for key, value in rope.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "dynamic":  # It would start at the head's own limit, which the target's may exceed.
        raise ValueError("a head cannot have the rotary scaling 'dynamic'")
    # The three axes of a multimodal rotary embedding are equal throughout a text.
    return {"rope_scaling": rope | {"rope_type": "default" if kind == "mrope" else kind}}
