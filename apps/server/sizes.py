"""Refuses a request that asks for too much, before the work that it would cost."""

from collections.abc import Sequence
from typing import Any

import pydantic_core

from specstep.apps.server import limits
from specstep.apps.server.errors import ApiError
from specstep.apps.server.limits import Bounds
from specstep.apps.server.protocol import Body, CompletionBody, as_prompts
from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import check_vocabulary
from specstep.from_json import GUIDE_NAMES
from specstep.sampler.forms import MAX_GRAMMAR_CHARACTERS


def check_lengths(fields: dict[str, Any], bounds: Bounds) -> None:
    """Looks at the lengths of a body's fields, before their items are checked one by one."""
    for name, items, limit in (
        ("prompt", as_prompts(fields.get("prompt")), limits.MAX_CHOICES),
        ("messages", fields.get("messages"), limits.MAX_MESSAGES),
        ("input", fields.get("input"), limits.MAX_MESSAGES),
        ("tools", fields.get("tools"), limits.MAX_TOOLS),
        ("logit_bias", fields.get("logit_bias"), bounds.vocab_size),
    ):
        if isinstance(items, list | dict) and len(items) > limit:
            raise ApiError(400, f"{name} has {len(items)} items: {bounds.rules[name]}", param=name)
    for prompt in () if fields.get("truncate_prompt_tokens") else as_prompts(fields.get("prompt")):
        if isinstance(prompt, list) and len(prompt) > bounds.max_seq_len and type(prompt[0]) is int:
            message = (
                f"the prompt has {len(prompt)} tokens, "
                f"more than the context limit of {bounds.max_seq_len}"
            )
            raise ApiError(400, message, param="prompt", code="context_length_exceeded")


def check_options(body: Body, bounds: Bounds) -> None:
    """Applies the limits that need no tokenizer, before any job is built."""
    if not 1 <= body.num_choices <= limits.MAX_CHOICES:
        raise ApiError(400, bounds.rules["prompt"], param="prompt")
    if body.num_choices > bounds.num_places:
        message = f"this server runs and queues at most {bounds.num_places} choices"
        raise ApiError(400, message, param="n")
    if body.num_choices * sum(map(len, body.bad_words or ())) > limits.MAX_BAD_WORD_CHARACTERS:
        message = (
            "the characters of bad_words times the number of choices must be at most "
            f"{limits.MAX_BAD_WORD_CHARACTERS}"
        )
        raise ApiError(400, message, param="bad_words")
    prompts = body.prompts if isinstance(body, CompletionBody) else ()
    for param, name, ids in (
        *(("prompt", "the prompt", prompt) for prompt in prompts if isinstance(prompt, list)),
        ("allowed_token_ids", "allowed_token_ids", body.allowed_token_ids),
    ):
        try:
            check_vocabulary(name, ids, bounds.vocab_size)
        except ValueError as error:
            raise ApiError(400, str(error), param=param) from None


def check_logprob_entries(
    lengths: Sequence[int | None], params: SamplingParams, bounds: Bounds
) -> None:
    """Bounds what many choices may collect. One choice is bounded by the context.

    Args:
        lengths: Each prompt's number of tokens, or `None` where it is not known yet.
        params: The request's options.
        bounds: For the context limit.
    """
    if len(lengths) * params.n == 1:
        return
    entries = 0
    for length in filter(None, lengths):
        if params.logprobs is not None:
            room = max(bounds.max_seq_len - length, 0)
            room = room if params.max_tokens is None else min(room, params.max_tokens)
            entries += params.n * room * (params.logprobs + 1)
        if params.prompt_logprobs is not None:
            entries += params.n * length * (params.prompt_logprobs + 1)
    if entries > limits.MAX_LOGPROB_ENTRIES:
        message = (
            f"the answer could hold {entries} logprobs or more, and the limit is "
            f"{limits.MAX_LOGPROB_ENTRIES}; lower n, max_tokens or logprobs"
        )
        raise ApiError(400, message, param="logprobs")


def check_forms(options: dict[str, Any]) -> None:
    """Measures output forms as they were sent. The compiler would first walk all of a schema."""
    for name in filter(options.get, GUIDE_NAMES):
        value = options[name]
        if name == "response_format":
            value = (value["json_schema"] or {}).get("schema")
        is_choice_of_forms = name in ("guided_decoding", "structured_outputs")
        for form in value.values() if is_choice_of_forms else [value]:
            text = form if isinstance(form, str) else pydantic_core.to_json(form)
            if len(text) > MAX_GRAMMAR_CHARACTERS:
                message = f"{name} has more than {MAX_GRAMMAR_CHARACTERS} characters"
                raise ApiError(400, message, param=name)
