"""Tells a line's options from its data, and reads them under the names that the server takes."""

import dataclasses
import difflib
import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from specstep.core.sampling_params import SamplingParams, offered_in
from specstep.from_json import OTHER_NAMES, read_options

HONOURED = {*offered_in("files"), *OTHER_NAMES, "cache_salt"}
# What other programs call our options.
_RENAMED = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "max_gen_len"), "max_tokens"),
    **dict.fromkeys(("n_predict", "num_predict", "max_tokens_to_sample"), "max_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_sequence", "stop_strings", "stop_words"), "stop"),
    **dict.fromkeys(("eos_token_id", "end_id", "stop_token_id"), "stop_token_ids"),
    **dict.fromkeys(("min_new_tokens", "min_length"), "min_tokens"),
    "max_length": "max_tokens",
    "num_return_sequences": "n",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "json_schema": "guided_json",
}
# Their options that we lack, and the values with which they ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_RENAMED, ()),
    **dict.fromkeys(("tools", "functions", "logits_processor", "logits_processors"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("best_of", "num_beams", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "mirostat"), (0,)),
    **dict.fromkeys(("echo", "use_beam_search", "continue_final_message"), (False,)),
    "add_generation_prompt": (True,),
    **dict.fromkeys(("return_generation_logits", "return_context_logits"), (False,)),
    **dict.fromkeys(("chat_template_kwargs", "extra_body", "generation_config"), ({},)),
    **dict.fromkeys(("chat_template", "guided_grammar", "bad_words_ids", "do_sample"), ()),
    "add_special_tokens": (),
    "sampling_params": ({},),
    "reasoning_effort": ("none",),
    "modalities": (["text"],),
    "suffix": ("",),
}
RANDOM_SEED = -1  # As in llama.cpp.
_SOURCES = {"prompt", "messages"}
_SYSTEM_PROMPT = re.compile(r"\s*system([ _]?(prompt|message))?\s*", re.IGNORECASE)
_SHORT_NAME = 4
_NEAR = 0.85


def is_option(name: str, value: Any) -> bool:
    """Says whether a field asks something of the answer, which we may or may not offer."""
    if name in _UNSUPPORTED:
        return value is not None and value not in _UNSUPPORTED[name]
    # These names are common in data too, so their values decide.
    if name in ("parameters", "options") and isinstance(value, dict):
        return bool(value.keys() & {*HONOURED, *_RENAMED})
    if name == "grammar":
        return isinstance(value, str) and "::=" in value
    if name == "prediction":
        return isinstance(value, str | list | dict | None)
    return name in HONOURED


def params_from_json(defaults: SamplingParams, fields: Mapping[str, Any]) -> SamplingParams:
    """Returns `defaults` with the options that were read from JSON, or raises `ValueError`."""
    given: dict[str, Any] = {
        # A table with gaps in a column of counts is saved with 12.0 for 12.
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }
    if name := min(given.keys() - HONOURED, default=None):
        advice = f"use {_RENAMED[name]!r}" if name in _RENAMED else "remove it"
        raise ValueError(f"{name!r} is not supported; {advice}, or rename it if it is data")
    options = read_options(given)
    if given.get("seed") == RANDOM_SEED:
        options["seed"] = None
    return dataclasses.replace(defaults, **options)


def find_misspelling(fields: Mapping[str, Any]) -> str | None:
    """Describes a field that would pass for data, but was most likely meant as an option."""
    wanted = HONOURED if _SOURCES & fields.keys() else HONOURED | _SOURCES
    for name in sorted(fields.keys() - HONOURED - _SOURCES - _UNSUPPORTED.keys()):
        meant = _nearest(name)
        if meant in HONOURED and _is_heading(name):
            continue
        if meant and meant in wanted - fields.keys() and _could_take(meant, fields[name]):
            return f"the field {name!r} is not known; did you mean {meant!r}?"
    return None


def warn_of_data(names: Iterable[str]) -> None:
    """Says once for each column whose name is like an option's that it is not taken for one."""
    for name in names:
        meant = _RENAMED.get(name) or _nearest(name)
        if name not in HONOURED and meant in HONOURED:
            message = f"{name!r} is kept as data; call it {meant!r} if it is meant as that option"
            warnings.warn(message, stacklevel=2)
        elif name in _UNSUPPORTED:
            warnings.warn(f"{name!r} is kept as data, and has no effect", stacklevel=2)
        elif _SYSTEM_PROMPT.fullmatch(name):
            message = f'{name!r} is kept as data; a system prompt goes in a JSON line\'s "messages"'
            warnings.warn(message, stacklevel=2)


def look_alikes(names: Iterable[str]) -> list[str]:
    """Lists the fields that are data, but named like a system prompt or a capitalised option."""
    return sorted(name for name in names if _is_heading(name) or _SYSTEM_PROMPT.fullmatch(name))


def _is_heading(name: str) -> bool:
    """Data sets have columns such as `Temperature`, and no program spells an option so."""
    word = name.strip()
    return word.isalpha() and not word.islower() and word.lower() in HONOURED


@functools.lru_cache(maxsize=1024)
def _nearest(name: str) -> str | None:
    """Returns the name of which this one is a slip, and not another word or a longer name."""
    name, scores = name[:100].strip().lower(), {}
    letters = re.sub(r"[\W_]", "", name)
    for option in sorted(HONOURED | _SOURCES):
        known = option.replace("_", "")
        if letters == known and len(known) > 1:
            return option
        if len(known) <= _SHORT_NAME:
            # Any other change of one letter is too often a word.
            swaps = {_swap(known, place) for place in range(len(known) - 1)}
            if swaps and (letters in swaps or _undouble(name) == _undouble(option)):
                return option
        elif letters[:1] == known[0] and not re.match(rf"{option}[\W_\d]", name):
            scores[option] = difflib.SequenceMatcher(None, letters, known).ratio()
    best = max(scores, key=scores.__getitem__, default=None)
    # Data sets are full of predictions, and that option cannot change an answer.
    return best if best and scores[best] >= _NEAR and best != "prediction" else None


def _swap(text: str, place: int) -> str:
    return text[:place] + text[place + 1] + text[place] + text[place + 2 :]


def _undouble(text: str) -> str:
    return re.sub(r"(.)\1+", r"\1", text)


def _could_take(option: str, value: Any) -> bool:
    if option in _SOURCES or isinstance(value, str):  # The value may have a slip as well.
        return True
    try:
        params_from_json(SamplingParams(), {"logprobs": True, option: value})
    except ValueError:
        return False
    return True
