"""Loads the tokenizer that is stored with a model."""

from typing import Any

from specstep.core.errors import ModelLoadError
from specstep.models.files import CONFIG, ModelFiles, one_line

_TEKKEN = "tekken.json"
_TEMPLATE = "chat_template.jinja"
_TOKENIZER_KEYS = ("model_type", "model_name", "tokenizer_class")
_OLDER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tiktoken.model")


def load_tokenizer(files: ModelFiles, *, trust_remote_code: bool = False) -> Any:
    """Returns a transformers tokenizer, or `None` if there are no tokenizer files."""
    if files.gguf:
        from specstep.models.gguf.checkpoint import gguf_tokenizer
        from specstep.models.gguf.header import Header

        return gguf_tokenizer(files, Header(files).settings)
    settings = files.read_json("tokenizer_config.json") or {}
    is_single_file = files.find("tokenizer.json") is not None
    has_code = "auto_map" in settings
    is_tekken = not (is_single_file or has_code) and files.find(_TEKKEN) is not None
    # Without any, transformers makes up an empty tokenizer for some families, such as Qwen2.
    if not (is_single_file or has_code or is_tekken or any(map(files.find, _OLDER_FILES))):
        return None
    # transformers would take a failed download of these for a file that does not exist.
    files.find(_TEMPLATE)
    if "added_tokens_decoder" not in settings:
        files.find("special_tokens_map.json")
        files.find("added_tokens.json")

    from transformers import AutoTokenizer

    try:
        if is_tekken:
            return _from_tekken(files, settings)
        options = {
            "trust_remote_code": trust_remote_code,
            **_plain_config(files, trust_remote_code),
        }
        if files.commit:
            # By name, because transformers corrects some repositories' tokenizers by their
            # names. It may go online only for the files of an unusual tokenizer.
            return AutoTokenizer.from_pretrained(
                files.name,
                revision=files.commit,
                local_files_only=(is_single_file and not has_code) or files.is_cache_only,
                **options,
            )
        with files.clean_folder() as folder:
            return AutoTokenizer.from_pretrained(folder, **options)
    except ModelLoadError:
        raise
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        if is_tekken:
            raise files.error(f"{_TEKKEN} is malformed: {one_line(error)}") from error
        raise files.error(f"transformers cannot load its tokenizer: {one_line(error)}") from error


def count_ids(tokenizer: Any) -> int:
    """Returns one more than a tokenizer's last id."""
    return max(tokenizer.get_vocab().values(), default=-1) + 1


def _plain_config(files: ModelFiles, trust_remote_code: bool) -> dict[str, Any]:
    """Stands in for a config class that transformers lacks, which it would seek and warn of."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    config = files.read_json(CONFIG) or {}
    family, runs_own = config.get("model_type"), trust_remote_code and "auto_map" in config
    if not isinstance(family, str) or family in CONFIG_MAPPING or runs_own:
        return {}
    kept = {key: config[key] for key in _TOKENIZER_KEYS if key in config}
    return {"config": PreTrainedConfig(**kept)}


def _from_tekken(files: ModelFiles, settings: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    from specstep.models.tekken import BOS, EOS, read_tekken

    backend = read_tekken(files.read_json(_TEKKEN) or {})
    ends = {"bos_token": BOS, "eos_token": EOS}
    template = files.find(_TEMPLATE)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8-sig")
        if template
        else settings.get("chat_template"),
        **{name: token for name, token in ends.items() if backend.token_to_id(token) is not None},
    )
