"""A model as it is stored: its configuration, tokenizer and weights."""

import copy
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from specstep.models import refusals
from specstep.models.changes import ChangedWeights, Changes
from specstep.models.files import CONFIG, ModelFiles
from specstep.models.gguf.names import models_among
from specstep.models.quantised.scheme import Scheme, read_scheme
from specstep.models.quantised.weights import QuantisedWeights
from specstep.models.tokenizer import count_ids, load_tokenizer
from specstep.models.weights import (
    DTYPES,
    INDEX_FILE,
    SINGLE_FILE,
    SafetensorsWeights,
    digest_weights,
)
from specstep.ops.formats import Matrix, dense

_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")


class Checkpoint:
    """A model in transformers' format. Only its configuration is read until more is asked for.

    Anything that cannot be read, or would not run as it was meant, raises `ModelLoadError`.

    Attributes:
        name: The hub name or folder, as given.
        files: Its files.
        config: The content of `config.json`, but for how the weights are quantised.
        trust_remote_code: Whether code that comes with the model may run.
        stored_format: The format's name, if the weights are stored quantised.
        changes: What is done to the weights as they are read.
    """

    stored_format: str | None = None
    changes = Changes()
    _scheme: Scheme | None = None

    def __init__(
        self, files: ModelFiles, *, trust_remote_code: bool = False, is_own_adapter: bool = False
    ) -> None:
        config, adapter = files.read_json(CONFIG), files.read_json("adapter_config.json")
        if adapter is not None and not (is_own_adapter and config):
            has_base = any(name in files.names() for name in (SINGLE_FILE, INDEX_FILE))
            raise files.error(refusals.adapter(adapter, has_base=has_base))
        if config is None:
            raise files.error(refusals.for_files(files.names()) or f"the folder has no {CONFIG}")
        if reason := refusals.for_config(config):
            raise files.error(reason)
        self._scheme = read_scheme(files, config)
        if self._scheme:
            self.stored_format, config = self._scheme.name, _without_quantisation(config)
        self.name = files.name
        self.files = files
        self.config = config
        self.trust_remote_code = trust_remote_code

    @staticmethod
    def open(
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> "Checkpoint":
        """Opens a folder, a GGUF file or a hub model. The cache stands in for a silent hub."""
        return Checkpoint.of(ModelFiles(model, revision), trust_remote_code=trust_remote_code)

    @staticmethod
    def of(files: ModelFiles, **options: bool) -> "Checkpoint":
        """Opens files of either format. The options are the constructor's."""
        has_config = not files.gguf and files.find(CONFIG)
        if not (files.gguf or has_config) and len(models := models_among(files.names())) == 1:
            files.gguf = models[0]
        if not files.gguf:
            return Checkpoint(files, **options)
        from specstep.models.gguf.checkpoint import GgufCheckpoint

        return GgufCheckpoint(files)

    @property
    def own_class(self) -> str | None:
        """The name of the model's class in the code that comes with it, if any does."""
        classes = self.config.get("auto_map")
        path = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
        return str(path).rpartition(".")[2] if path else None

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The content of `generation_config.json`; empty without that file."""
        return self.files.read_json("generation_config.json") or {}

    @cached_property
    def weights(self) -> Mapping[str, Matrix]:
        """The tensors by transformers' names, each read and changed when it is used."""
        if not self.changes:
            return self.base_weights
        is_tied = bool(self.text_setting("tie_word_embeddings"))
        return ChangedWeights(self.base_weights, self.changes, is_tied)

    @cached_property
    def base_weights(self) -> Mapping[str, Matrix]:
        """The same without the changes."""
        stored = self.file_tensors
        if self._scheme is None:
            return stored
        assert isinstance(stored, SafetensorsWeights)
        named = self.text_setting("dtype") or self.text_setting("torch_dtype")
        dtype = DTYPES.get(str(named), torch.bfloat16)
        return QuantisedWeights(stored, self._scheme, dtype, self.files)

    @cached_property
    def file_tensors(self) -> Mapping[str, Tensor]:
        """The tensors as the files name and pack them."""
        named = self.config.get("transformers_weights")
        # transformers would read that file even if it is pickled.
        if named not in (None, SINGLE_FILE, INDEX_FILE):
            raise self.files.error(
                f"its config takes the weights from {named!r}; "
                f"only {SINGLE_FILE} or shards are read"
            )
        # These come first, so that a cache which has the weights lacks nothing else offline.
        _ = self.generation_config, self.tokenizer
        return SafetensorsWeights(
            self.files, prefers_index=named == INDEX_FILE, may_be_quantised=bool(self._scheme)
        )

    @property
    def packing(self) -> dict[str, Any]:
        """What the meaning of `file_tensors` depends on, beside the config."""
        return asdict(self._scheme) if self._scheme else {}

    def check_unused(self, names: Collection[str]) -> None:
        """Raises `ModelLoadError` if the model would need any of these tensors."""
        if self.stored_format == "GPTQ":  # AutoGPTQ gives every layer a bias, if only of zeros.
            names = set(names) - _zero_biases(names, self.base_weights)
        if reason := refusals.for_unused(names, self.config):
            raise self.files.error(reason)

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or `None` if the model has no tokenizer files."""
        return load_tokenizer(self.files, trust_remote_code=self.trust_remote_code)

    def drop_tokenizer(self) -> None:
        """Frees the tokenizer, and keeps what follows from it. A paired draft needs no more."""
        _ = self.vocab_size
        self.tokenizer = None

    @cached_property
    def vocab_size(self) -> int:
        """The number of ids that may be emitted: the output layer's rows without its padding."""
        if self.tokenizer is None:
            return self.vocab_rows
        return min(self.vocab_rows, count_ids(self.tokenizer) or self.vocab_rows)

    @cached_property
    def vocab_rows(self) -> int:
        """The output layer's rows."""
        rows = self.text_setting("vocab_size")
        if rows is None:
            rows = self._implied_rows()
        if type(rows) is not int or rows < 1:
            raise self.files.error(f"vocab_size in {CONFIG} must be a positive integer: {rows!r}")
        return rows

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The ids that the generation config, the config and the tokenizer say end a text."""
        chosen = self._token_ids(self.generation_config.get("eos_token_id"))
        configured = self._token_ids(self.text_setting("eos_token_id"))
        if chosen:
            # The config's is then often a default left from another vocabulary.
            added = getattr(self.tokenizer, "added_tokens_decoder", {})
            configured = [i for i in configured if i in added and added[i].special]
        ids = [
            *chosen,
            *configured,
            *self._token_ids(getattr(self.tokenizer, "eos_token_id", None)),
        ]
        return tuple(dict.fromkeys(i for i in ids if 0 <= i < self.vocab_size))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the configuration and of every tensor, wherever they are stored."""
        config = {key: value for key, value in self.config.items() if key not in _INCIDENTAL_KEYS}
        settings = [config, self.packing, self.changes.describe()]
        return digest_weights(self.file_tensors, [settings, self.vocab_size, self.eos_token_ids])

    def _token_ids(self, value: Any) -> list[int]:
        ids = [i for i in (value if isinstance(value, list) else [value]) if i is not None]
        for token in ids:
            if type(token) is not int:
                raise self.files.error(f"eos_token_id must be token ids, not {token!r}")
        return ids

    def _implied_rows(self) -> Any:
        """Asks transformers for a `vocab_size` that is left at its default, or has another name."""
        from transformers import CONFIG_MAPPING

        try:
            config = CONFIG_MAPPING[self.config["model_type"]].from_dict(copy.deepcopy(self.config))
            return config.get_text_config(decoder=True).vocab_size
        except Exception:  # Each config class checks its values in its own way.
            return None

    def text_setting(self, key: str) -> Any:
        """Reads a setting that a multimodal model keeps in its `text_config`."""
        nested = self.config.get("text_config")
        value = self.config.get(key)
        return nested.get(key) if value is None and isinstance(nested, dict) else value


def _zero_biases(names: Collection[str], weights: Mapping[str, Matrix]) -> set[str]:
    """Picks those. A name that transformers has changed stands for the ones that end like it."""

    def endings(name: str) -> list[str]:
        return [name.split(".", cut)[-1] for cut in range(name.count("."))]

    is_zero: dict[str, bool] = {}
    for name in (name for name in weights if name.endswith(".bias")):
        own = not dense(weights[name]).any()
        is_zero |= {ending: own and is_zero.get(ending, True) for ending in endings(name)}
    return {n for n in names if next((is_zero[e] for e in endings(n) if e in is_zero), False)}


def _without_quantisation(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in refusals.QUANTISATION_KEYS}
    if isinstance(nested := kept.get("text_config"), dict):
        kept["text_config"] = _without_quantisation(nested)
    return kept
