"""A model as it is stored: its configuration, tokenizer and weights."""

import copy
import hashlib
import json
import os
from functools import cached_property
from typing import Any, Self

from specstep.models import refusals
from specstep.models.files import CONFIG, ModelFiles
from specstep.models.tokenizer import count_ids, load_tokenizer
from specstep.models.weights import INDEX_FILE, SINGLE_FILE, SafetensorsWeights

_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")


class Checkpoint:
    """A model in transformers' format. Only its configuration is read until more is asked for.

    Anything that cannot be read, or would not run as it was meant, raises `ModelLoadError`.

    Attributes:
        name: The hub name or folder, as given.
        files: Its files.
        config: The content of `config.json`.
        trust_remote_code: Whether code that comes with the model may run.
        stored_format: The format's name, if the weights are stored quantised.
    """

    stored_format: str | None = None

    def __init__(self, files: ModelFiles, *, trust_remote_code: bool = False) -> None:
        config, adapter = files.read_json(CONFIG), files.read_json("adapter_config.json")
        if adapter is not None:
            has_base = any(name in files.names() for name in (SINGLE_FILE, INDEX_FILE))
            raise files.error(refusals.adapter(adapter, has_base=has_base))
        if config is None:
            raise files.error(refusals.for_files(files.names()) or f"the folder has no {CONFIG}")
        if reason := refusals.for_config(config) or _modelopt_refusal(files):
            raise files.error(reason)
        self.name = files.name
        self.files = files
        self.config = config
        self.trust_remote_code = trust_remote_code

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Opens a folder or a hub model. The cache stands in for a hub that gives no answer."""
        return cls(ModelFiles(model, revision), trust_remote_code=trust_remote_code)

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
    def weights(self) -> SafetensorsWeights:
        """The tensors by name, each read when it is used."""
        named = self.config.get("transformers_weights")
        # transformers would read that file even if it is pickled.
        if named not in (None, SINGLE_FILE, INDEX_FILE):
            raise self.files.error(
                f"its config takes the weights from {named!r}; "
                f"only {SINGLE_FILE} or shards are read"
            )
        # These come first, so that a cache which has the weights lacks nothing else offline.
        _ = self.generation_config, self.tokenizer
        return SafetensorsWeights(self.files, prefers_index=named == INDEX_FILE)

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or `None` if the model has no tokenizer files."""
        return load_tokenizer(self.files, trust_remote_code=self.trust_remote_code)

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
        tensors = {name: self.weights.digest(name) for name in self.weights}
        content = [config, tensors, self.vocab_size, self.eos_token_ids]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]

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


def _modelopt_refusal(files: ModelFiles) -> str | None:
    """NVIDIA's ModelOpt describes its quantisation in a file of its own."""
    content = files.read_json("hf_quant_config.json") or {}
    settings = content.get("quantization", content)
    if isinstance(settings, dict) and (kind := settings.get("quant_algo")):
        return refusals.quantised(f"ModelOpt's {kind}, see hf_quant_config.json")
    return None
