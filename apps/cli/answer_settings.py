"""What an answer depends on, which a result records so that a resumed run can compare it."""

import dataclasses
import hashlib
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch

from specstep.apps.cli.options import ModelFlags, ProtocolFlags, SamplingFlags
from specstep.apps.files.input_file import InputLine
from specstep.apps.lines.order import Order
from specstep.apps.lines.requests import LineRequests
from specstep.core.sampling_params import SamplingParams
from specstep.llm import LLM
from specstep.models.checkpoint import Checkpoint
from specstep.models.loaded_model import open_model

VERSION = 1

_INCIDENTAL_CONFIG = ("_name_or_path", "transformers_version", "use_cache")
_PROBE = "The  tokenizer's\tprobe: 12345 naïve words, 猫.\n"
_MAX_VALUE_CHARACTERS = 60
_DEFAULTS = SamplingParams()
# The values with which a filter keeps every token.
_OPEN_FILTERS = {"top_k": (0, -1), "top_p": (1,), "min_p": (0,)}
_UNORDERED = ("stop", "stop_token_ids", "allowed_token_ids", "bad_words")
# They describe the result, and are not simply compared.
_NOTES = ("version", "model_name", "max_seq_len", "length")
_DIGESTS = ("tokenizer", "chat_template", "draft", "adapter")
_FLAGS = {
    field.name
    for group in (ModelFlags, ProtocolFlags, SamplingFlags)
    for field in dataclasses.fields(group)
}


class AnswerSettings:
    """Describes each line's settings, in such a form that equal ones give the same answer.

    Whatever cannot change the line's answer is left out: a flag that the line overrides, the seed
    of a greedy request, the draft where verification makes up for it, the batch, the ranks.
    """

    def __init__(self, llm: LLM, flags: ModelFlags, requests: LineRequests) -> None:
        self._llm, self._flags, self._requests = llm, flags, requests
        checkpoint, tokenizer = llm.engine.checkpoint, llm.tokenizer
        self._common = {
            "version": VERSION,
            "model_name": requests.model_name,
            "model": _digest_model(checkpoint),
            "tokenizer": tokenizer and _digest([tokenizer.get_vocab(), tokenizer.encode(_PROBE)]),
            "quantization": flags.arguments()["quantization"],
            **checkpoint.changes.describe(),
            "backend": llm.engine.backend,
            "kernels": llm.engine.kernels,
        }
        self._chat_template = _digest(getattr(tokenizer, "chat_template", None))

    def record(self, line: InputLine, order: Order) -> dict[str, Any]:
        """Returns the settings to save with a line's result."""
        params = order.jobs[0].submission.params
        requests = [request for job in order.jobs for request in job.requests]
        settings = self._describe(line, params) | {"length": max(len(r.tokens) for r in requests)}
        cut = (request for request in requests if request.finish_reason == "length")
        if any(request.num_output_tokens != params.max_tokens for request in cut):
            settings["max_seq_len"] = self._llm.max_seq_len
        return settings

    def find_change(self, line: InputLine, saved: Any) -> str | None:
        """Names the settings by which this run would answer the line otherwise, if it would."""
        if not (isinstance(saved, dict) and saved.get("version") == VERSION):
            return f"their record is not of version {VERSION}, and may need a newer specstep"
        try:
            now = self._describe(line, self._requests.params(line))
        except ValueError as error:
            return str(error)
        changes = [
            _word_change(name, saved, now)
            for name in dict.fromkeys([*now, *saved])
            if name not in _NOTES and saved.get(name) != now.get(name)
        ]
        # The context limit follows the free memory, so it counts only where an answer meets it.
        limit, length = self._llm.max_seq_len, saved.get("length", 0)
        if saved.get("max_seq_len", limit) != limit or length > limit:
            before = saved.get("max_seq_len", f"at least {length}")
            changes.append(f"--max-seq-len was {before} and is now {limit}")
        return "; ".join(changes) or None

    def _describe(self, line: InputLine, params: SamplingParams) -> dict[str, Any]:
        is_chat = self._requests.is_chat(line)
        settings = self._common | {"chat": is_chat} | _describe_params(params)
        if is_chat:
            settings["chat_template"] = self._chat_template
        elif line.is_text and (text := line.fields["prompt"]) != line.message:
            settings["spaces"] = _shorten(text.split(line.message))
        if is_chat and line.is_batch:
            parsers = self._llm.chat_jobs.template.parsers
            named = {"tool_call_parser": parsers.calls, "reasoning_parser": parsers.reasoning}
            settings |= {name: value for name, value in named.items() if value != "auto"}
        if not params.ignore_eos:
            settings["eos_token_ids"] = sorted(self._llm.engine.checkpoint.eos_token_ids)
        if "seed" in settings:
            settings |= self._describe_drafting(params)
            if params.seed == self._requests.seed_for(line):
                settings |= {"seed": None, "random_seed": self._flags.random_seed}
        return {name: value for name, value in settings.items() if value is not None}

    def _describe_drafting(self, params: SamplingParams) -> dict[str, Any]:
        """Only rejection and block verification make a seeded text depend on its drafts."""
        arguments = self._flags.arguments()
        if arguments["verification"] in ("auto", "coupled"):
            return {}
        names = ["verification"]
        if self._draft or params.prediction:
            names.append("draft_len")
        if self._draft not in (None, "ngram"):
            names += ["draft_quantization", "enable_mixed_sampler", "max_total_draft_tokens"]
        if params.draft_len is not None:
            arguments["draft_len"] = params.draft_len
        settings = {name: arguments[name] for name in names}
        settings["draft_layers"] = arguments["draft_layers"] and list(arguments["draft_layers"])
        return settings | {"draft": self._draft, "prediction": _shorten(params.prediction)}

    @cached_property
    def _draft(self) -> str | None:
        draft, revision = self._flags.draft, self._flags.draft_revision
        if draft in (None, "ngram", "mtp"):
            return draft
        return _digest_model(open_model(draft, revision=revision, may_be_head=True))


def _describe_params(params: SamplingParams) -> dict[str, Any]:
    """Lists the options that have an effect, each in one spelling."""
    values = dict(vars(params))
    del values["draft_len"], values["prediction"]
    for name, open_values in _OPEN_FILTERS.items():
        if values[name] in open_values:
            values[name] = None
    if params.logprobs is None:
        values["logprobs_mode"] = None
    if params.is_greedy:
        values["seed"] = None
    shows_filters = values["logprobs_mode"] == "processed" and params.temperature != 0
    if params.is_greedy and not (shows_filters and (params.top_k == 1 or params.top_p == 0)):
        values |= dict.fromkeys(["temperature", *_OPEN_FILTERS])
    elif params.temperature is None:
        values["temperature"] = 1.0
    for name in _UNORDERED:
        values[name] = sorted(set(values[name] or ())) or None
    values["logit_bias"] = {k: v for k, v in sorted((params.logit_bias or {}).items()) if v} or None
    if guide := params.guided_decoding:
        # A schema's order is that of the output's fields, so it is kept.
        values["guided_decoding"] = {name: form for name, form in vars(guide).items() if form}
    is_set = {name: value not in (None, getattr(_DEFAULTS, name)) for name, value in values.items()}
    return {name: _shorten(value) for name, value in values.items() if is_set[name]}


def _word_change(name: str, saved: dict[str, Any], now: dict[str, Any]) -> str:
    label = name
    if name in _FLAGS:
        label = "--" + name.replace("_", "-")
    if name == "model":
        return (
            f"--model has other weights, another dtype or another config (it was "
            f"{saved.get('model_name')!r} and is now {now['model_name']!r})"
        )
    if name == "chat":
        before, after = ("--chat" if each.get(name) else "--no-chat" for each in (saved, now))
        return f"it had {before} and now has {after}"
    if name in _DIGESTS:
        return f"{label} differs"
    unset = getattr(_DEFAULTS, name, None)
    values = (each.get(name, unset) for each in (saved, now))
    before, after = ("unset" if value is None else json.dumps(value) for value in values)
    return f"{label} was {before} and is now {after}"


def _shorten(value: Any) -> Any:
    """Returns a value as JSON would give it back, or a digest of a long one."""
    text = json.dumps(value)
    is_plain = len(text) <= _MAX_VALUE_CHARACTERS and "Infinity" not in text
    return json.loads(text) if is_plain else f"sha256:{_digest(text)}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _digest_model(checkpoint: Checkpoint) -> str:
    """Covers every weight, since a fine-tune may change only a few rows."""

    def summarize(name: str) -> list[Any]:
        tensor = checkpoint.file_tensors[name]
        data = tensor.reshape(-1).view(torch.uint8).numpy()
        return [name, str(tensor.dtype), tensor.shape, zlib.crc32(data.data)]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        tensors = list(pool.map(summarize, sorted(checkpoint.file_tensors)))
    config = {k: v for k, v in checkpoint.config.items() if k not in _INCIDENTAL_CONFIG}
    return _digest([config | checkpoint.packing, tensors])
