"""Reads `tekken.json`, the tokenizer file of Mistral's later models."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

BOS, EOS = "<s>", "</s>"

# The first ids of a file that does not list its special tokens.
_UNLISTED = (
    *("<unk>", BOS, EOS, "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def read_tekken(content: Mapping[str, Any]) -> Tokenizer:
    """Builds a tokenizer with the ids that Mistral's own gives, the opening BOS included.

    transformers' conversion leaves out the BOS, and in some versions numbers the tokens wrongly.
    """
    config, special = content["config"], _special_tokens(content)
    # The file lists more tokens than the model has.
    entries = content["vocab"]
    entries = entries[: config.get("default_vocab_size", 2**31) - len(special)]
    letters = bytes_to_unicode()
    pieces = [
        base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(letters)
        for entry in entries
    ]
    ids = {piece: index for index, piece in enumerate(pieces, len(special))}
    # Any two neighbours that spell a token merge, and the token with the lowest id goes first.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    ids |= {token: index for index, token in enumerate(special)}

    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(config["pattern"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    if BOS in special:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, ids[BOS])]
        )
    return tokenizer


def _special_tokens(content: Mapping[str, Any]) -> list[str]:
    listed = content.get("special_tokens")
    names = dict(enumerate(_UNLISTED))
    if listed is not None:
        names = {entry["rank"]: entry["token_str"] for entry in listed}
    count = content["config"].get("default_num_special_tokens", len(names))
    return [names.get(index, f"<SPECIAL_{index}>") for index in range(count)]
