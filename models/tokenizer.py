"""Loads the tokenizer that is stored with a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from specstep.core.errors import ModelLoadError
from specstep.models.files import CONFIG, ModelFiles, one_line

_TEKKEN = "tekken.json"
_TEMPLATE = "chat_template.jinja"
_TOKENIZER_KEYS = ("model_type", "model_name", "tokenizer_class")
_OLDER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tiktoken.model")
# These add nothing to a `tokenizer.json`. transformers would rebuild the last two from its tokens
# and merges alone, and lose how it splits words: SmolLM2's cuts before each digit.
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend", "GPT2Tokenizer", "Qwen2Tokenizer")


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

    try:
        if is_tekken:
            return _from_tekken(files, settings)
        is_whole = is_single_file and not has_code and _adds_nothing(settings)
        load = _plain_loader() if is_whole else _auto_loader(files, trust_remote_code)
        if files.commit:
            # By name, because transformers corrects some repositories' tokenizers by their
            # names. It may go online only for the files of an unusual tokenizer.
            return load(
                files.name,
                revision=files.commit,
                local_files_only=(is_single_file and not has_code) or files.is_cache_only,
            )
        with files.clean_folder() as folder:
            return load(folder)
    except ModelLoadError:
        raise
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        if is_tekken:
            raise files.error(f"{_TEKKEN} is malformed: {one_line(error)}") from error
        raise files.error(f"transformers cannot load its tokenizer: {one_line(error)}") from error


def count_ids(tokenizer: Any) -> int:
    """Returns one more than a tokenizer's last id."""
    return max(tokenizer.get_vocab().values(), default=-1) + 1


def _adds_nothing(settings: dict[str, Any]) -> bool:
    """Says whether a tokenizer's class has no part in it. It may supply an EOS, or add a space."""
    is_plain = str(settings.get("tokenizer_class")).removesuffix("Fast") in _PLAIN_CLASSES
    return is_plain and "eos_token" in settings and not settings.get("add_prefix_space")


def _plain_loader() -> Callable[..., Any]:
    """Takes `tokenizer.json` as it is. It needs no config class, whose imports are large."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained


def _auto_loader(files: ModelFiles, trust_remote_code: bool) -> Callable[..., Any]:
    from transformers import AutoTokenizer

    options = _plain_config(files, trust_remote_code)
    return partial(AutoTokenizer.from_pretrained, trust_remote_code=trust_remote_code, **options)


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
