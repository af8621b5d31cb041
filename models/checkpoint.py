"""A model as it is stored: its configuration, tokenizer and weights."""

import copy
import hashlib
import json
import os
from functools import cached_property
from typing import Any, Self

from specstep.models.files import CONFIG, ModelFiles, one_line
from specstep.models.weights import SafetensorsWeights

_OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")


class Checkpoint:
    """A model in transformers' format. Only its configuration is read until more is asked for.

    Anything that cannot be read raises `ModelLoadError`.

    Attributes:
        name: The hub name or folder, as given.
        files: Its files.
        config: The content of `config.json`.
        trust_remote_code: Whether code that comes with the model may run.
    """

    def __init__(self, files: ModelFiles, *, trust_remote_code: bool = False) -> None:
        config = files.read_json(CONFIG)
        if config is None:
            raise files.error(f"the folder has no {CONFIG}")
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
        """Opens a folder or a hub model. A cached revision is used without asking the hub."""
        return cls(ModelFiles(model, revision), trust_remote_code=trust_remote_code)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The content of `generation_config.json`; empty without that file."""
        return self.files.read_json("generation_config.json") or {}

    @cached_property
    def weights(self) -> SafetensorsWeights:
        """The tensors by name, each read when it is used."""
        return SafetensorsWeights(self.files)

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or `None` if the model has no tokenizer files."""
        files = self.files
        settings = files.read_json("tokenizer_config.json") or {}
        has_single_file = files.find("tokenizer.json") is not None
        has_code = "auto_map" in settings
        if not (has_single_file or has_code or any(map(files.find, _OLDER_TOKENIZER_FILES))):
            return None
        if "chat_template" not in settings:
            files.find("chat_template.jinja")
        if "added_tokens_decoder" not in settings:
            files.find("special_tokens_map.json")
            files.find("added_tokens.json")

        from transformers import AutoTokenizer

        trust = self.trust_remote_code
        try:
            if files.commit:
                # By name, because transformers corrects some repositories' tokenizers by their
                # names. It may go online only for the files of an unusual tokenizer.
                return AutoTokenizer.from_pretrained(
                    self.name,
                    revision=files.commit,
                    local_files_only=has_single_file and not has_code,
                    trust_remote_code=trust,
                )
            with files.clean_folder() as folder:
                return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        except Exception as error:  # The tokenizers library raises plain `Exception`.
            raise files.error(
                f"transformers cannot load its tokenizer: {one_line(error)}"
            ) from error

    @cached_property
    def vocab_size(self) -> int:
        """The number of ids that may be emitted: the output layer's rows without its padding."""
        rows = self._text_setting("vocab_size")
        if rows is None:
            rows = self._implied_rows()
        if type(rows) is not int or rows < 1:
            raise self.files.error(f"vocab_size in {CONFIG} must be a positive integer: {rows!r}")
        if self.tokenizer is None:
            return rows
        return min(rows, max(self.tokenizer.get_vocab().values(), default=rows) + 1)

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """Every id that the generation config, the config or the tokenizer says ends a text."""
        named = (
            self.generation_config.get("eos_token_id"),
            self._text_setting("eos_token_id"),
            getattr(self.tokenizer, "eos_token_id", None),
        )
        ids = [i for value in named for i in (value if isinstance(value, list) else [value])]
        for token in ids:
            if token is not None and type(token) is not int:
                raise self.files.error(f"eos_token_id must be token ids, not {token!r}")
        return tuple(dict.fromkeys(i for i in ids if i is not None and 0 <= i < self.vocab_size))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the configuration and of samples of every tensor, wherever they are stored."""
        config = {key: value for key, value in self.config.items() if key not in _INCIDENTAL_KEYS}
        tensors = {name: self.weights.digest(name) for name in self.weights}
        content = [config, tensors, self.vocab_size, self.eos_token_ids]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]

    def _implied_rows(self) -> Any:
        """Asks transformers for a `vocab_size` that is left at its default, or has another name."""
        from transformers import CONFIG_MAPPING

        try:
            config = CONFIG_MAPPING[self.config["model_type"]].from_dict(copy.deepcopy(self.config))
            return config.get_text_config(decoder=True).vocab_size
        except Exception:  # Each config class checks its values in its own way.
            return None

    def _text_setting(self, key: str) -> Any:
        """Reads a setting that a multimodal model keeps in its `text_config`."""
        nested = self.config.get("text_config")
        return self.config.get(key, nested.get(key) if isinstance(nested, dict) else None)
