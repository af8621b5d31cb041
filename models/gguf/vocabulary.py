"""Builds a tokenizer from a GGUF file's settings, with the ids that llama.cpp gives.

transformers' conversion knows fewer of the ways to split a text, takes the padding for tokens, and
in some versions drops the opening BOS.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

_SPACE = "▁"
_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _SIGNS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
# The values of `tokenizer.ggml.pre`, and the patterns that cut a text into words, in turn.
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral")
_QWEN = ("qwen2", "deepseek-r1-qwen", "megrez")
_PATTERNS = {
    (*_LLAMA3, "smaug-bpe", "dbrx"): [rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"],
    _QWEN: [rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}"],
    ("tekken",): [rf"{_CASED}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"],
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): [r"\p{N}", _GPT2],
    ("gpt-2", "olmo", "mpt"): [_GPT2],
    ("default",): [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
}
# These take a word that is a token as it is, and by default open a text with BOS.
_TIKTOKEN = (*_LLAMA3, "tekken")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file names one EOS, so llama.cpp tells the others by their spelling.
_STOPS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("</s>", "<end_of_turn>", "<EOT>"),
)


class Vocabulary:
    """The `tokenizer.` settings of a file. Any that make no sense raise `ValueError`."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._is_sentencepiece = self._get("model") == "llama"
        tokens = self._list("tokens", str, [])
        self._kinds = self._list("token_type", int, [TokenType.NORMAL] * len(tokens), len(tokens))
        # The converter makes up a token for each padding row of the embedding.
        size = len(tokens)
        while size and tokens[size - 1] == f"[PAD{size - 1}]":
            size -= 1
        self._tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens[:size])]

    def stop_ids(self) -> list[int]:
        """Returns the tokens that end a text or a turn."""
        named = [self._special_id(role) for role in ("eos", "eot", "eom")]
        # Older converters gave every token that was added to a vocabulary the second kind.
        added = self._of_kind(TokenType.CONTROL) + self._of_kind(TokenType.USER_DEFINED)
        spelt = [i for i, token in added if token in _STOPS]
        return [token for token in dict.fromkeys([*named, *spelt]) if token is not None]

    def tokenizer(self) -> Any:
        """Returns a transformers tokenizer with the chat template, or `None` without tokens."""
        from transformers import PreTrainedTokenizerFast

        model = self._get("model", "none")
        if model in ("none", "no_vocab"):
            return None
        if model not in ("llama", "gpt2"):
            raise ValueError(f"the kind {model!r:.40} is not supported")
        ids = {token: index for index, token in enumerate(self._tokens)}
        if not ids or len(ids) < len(self._tokens):
            raise ValueError("tokenizer.ggml.tokens is empty, or has a token twice")
        backend = self._sentencepiece(ids) if self._is_sentencepiece else self._byte_level(ids)
        for kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            flags = {"special": kind != TokenType.USER_DEFINED, "normalized": False}
            backend.add_tokens([AddedToken(token, **flags) for _, token in self._of_kind(kind)])

        found = {name: self._special_id(role) for name, role in _ROLES.items()}
        special = {name: self._tokens[i] for name, i in found.items() if i is not None}
        opens = self._is_sentencepiece or self._get("pre") in _TIKTOKEN
        before = ["bos"] if self._get("add_bos_token", opens) and "bos" in special else []
        after = ["eos"] if self._get("add_eos_token") and "eos" in special else []
        backend.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            special_tokens=[
                {"id": name, "ids": [found[name]], "tokens": [special[name]]}
                for name in before + after
            ],
        )
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=self._chat_template(),
            clean_up_tokenization_spaces=False,
            **{f"{name}_token": token for name, token in special.items()},
        )

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        name = self._get("pre") or "default"
        patterns = next((value for names, value in _PATTERNS.items() if name in names), None)
        if patterns is None:
            raise ValueError(f"the pre-tokenizer {name!r:.40} is not supported")
        merges = [merge.partition(" ")[::2] for merge in self._list("merges", str, [])]
        merges = [(a, b) for a, b in merges if a in ids and b in ids and a + b in ids]
        backend = Tokenizer(models.BPE(ids, merges, ignore_merges=name in _TIKTOKEN))
        if name in _QWEN:  # As Qwen's own tokenizer does, though llama.cpp does not.
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        scores = self._list("scores", int | float, [0] * len(ids), len(ids))
        # Any two neighbours that spell a token merge, and the best score goes first.
        ranked = sorted(self._of_kind(TokenType.NORMAL), key=lambda item: -scores[item[0]])
        merges = [
            (token[:cut], token[cut:])
            for _, token in ranked
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        unknown = self._special_id("unknown")
        spelt = None if unknown is None else self._tokens[unknown]
        backend = Tokenizer(models.BPE(ids, merges, unk_token=spelt, byte_fallback=True))
        there: list[Any] = [normalizers.Replace(" ", _SPACE)]
        back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", True):
            there.insert(0, normalizers.Prepend(_SPACE))
            back.append(decoders.Strip(" ", 1, 0))
        backend.normalizer, backend.decoder = normalizers.Sequence(there), decoders.Sequence(back)
        return backend

    def _chat_template(self) -> str | dict[str, str] | None:
        key = "tokenizer.chat_template"
        templates = {
            name.removeprefix(key).removeprefix(".") or "default": value
            for name, value in self._settings.items()
            if name.startswith(key) and isinstance(value, str)
        }
        return templates if templates.keys() - {"default"} else templates.get("default")

    def _of_kind(self, kind: TokenType) -> list[tuple[int, str]]:
        return [item for item in enumerate(self._tokens) if self._kinds[item[0]] == kind]

    def _special_id(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role) if self._is_sentencepiece else None
        token = self._get(f"{role}_token_id", default)
        return token if type(token) is int and 0 <= token < len(self._tokens) else None

    def _get(self, key: str, default: Any = None) -> Any:
        return self._settings.get(f"tokenizer.ggml.{key}", default)

    def _list(self, key: str, kind: Any, default: Sequence[Any], count: int = 0) -> list[Any]:
        items = self._get(key, default)
        if not isinstance(items, list) or (items and not isinstance(items[0], kind)):
            raise ValueError(f"tokenizer.ggml.{key} is not a list of the right type")
        if len(items) < count:
            raise ValueError(f"tokenizer.ggml.{key} has {len(items)} items for {count} tokens")
        return items
