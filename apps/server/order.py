"""Turns a request's body into jobs for the engine."""

import re
from functools import partial
from typing import Any

from specstep.apps.server import limits, sizes
from specstep.apps.server.errors import ApiError
from specstep.apps.server.protocol import Body, CompletionBody
from specstep.core.sampling_params import SamplingParams
from specstep.executor.admission import Prompt
from specstep.executor.job import Job
from specstep.from_json import FieldError, read_options
from specstep.llm import LLM


def make_jobs(llm: LLM, body: Body, bounds: limits.Bounds) -> list[Job]:
    """Tokenises the prompts and compiles any grammar. It may be slow, and raises `ApiError`."""
    if body.best_of not in (None, 1, body.n):
        raise _unsupported("best_of", "other than 1 or n is not supported")
    try:
        params = _sampling_params(llm, body)
        return _jobs(llm, _prompts(llm, body), params, body.cache_salt, bounds)
    except FieldError as error:
        raise ApiError(400, str(error), param=error.field) from None
    except ValueError as error:
        code = "context_length_exceeded" if "context limit" in str(error) else None
        raise ApiError(400, str(error), code=code) from None


def _jobs(
    llm: LLM, prompts: list[Prompt], params: SamplingParams, salt: str | None, bounds: limits.Bounds
) -> list[Job]:
    """Starts with the prompts most likely to be refused: empty ones, and then the longest."""
    # A text's length is known only once it is tokenised.
    lengths = [None if isinstance(prompt, str) else len(prompt) for prompt in prompts]
    sizes.check_logprob_entries(lengths, params, bounds)
    jobs: dict[int, Job] = {}
    create = partial(llm.engine.jobs.create, params=params, streams=True, cache_salt=salt)
    for place in sorted(range(len(prompts)), key=lambda i: (bool(prompts[i]), -len(prompts[i]))):
        jobs[place] = create(prompts[place], beside=next(iter(jobs.values()), None))
        lengths[place] = len(jobs[place].submission.token_ids)
        sizes.check_logprob_entries(lengths, params, bounds)
    return [jobs[place] for place in range(len(prompts))]


def _prompts(llm: LLM, body: Body) -> list[Prompt]:
    if isinstance(body, CompletionBody):
        return body.prompts
    conversation = [
        {
            "role": "system" if message.role == "developer" else message.role,
            **message.model_dump(include={"content", "name"} if message.name else {"content"}),
        }
        for message in body.messages
    ]
    if body.reasoning_effort not in (None, "none"):
        raise _unsupported("reasoning_effort", 'other than "none" is not supported')
    prompt = llm.encode_chat(conversation)
    if body.reasoning_effort and _reasons(llm.tokenizer, prompt):
        raise _unsupported("reasoning_effort", "is not supported for a model that reasons")
    return [prompt]


def _reasons(tokenizer: Any, prompt: list[int]) -> bool:
    """Says whether the template has a switch for reasoning, or has opened the answer with it."""
    has_switch = re.search("enable_thinking|reasoning_effort", str(tokenizer.chat_template))
    return bool(has_switch) or tokenizer.decode(prompt[-8:]).rstrip().endswith("<think>")


def _unsupported(name: str, words: str) -> ApiError:
    return ApiError(400, f"{name!r} {words}", param=name, code="unsupported_parameter")


def _sampling_params(llm: LLM, body: Body) -> SamplingParams:
    given = body.options
    sizes.check_forms(given)
    options = read_options(given)
    if isinstance(body, CompletionBody) and body.echo and body.logprobs is not None:
        options["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    if body.max_tokens == 0:  # The library takes it only from a request that scores its prompt.
        options.setdefault("prompt_logprobs", 0)
    options["stop"] = list(filter(None, body.stop)) if type(body.stop) is list else body.stop or ()
    # Without repeats the vocabulary bounds this list, which the engine reads for each choice.
    options["allowed_token_ids"] = body.allowed_token_ids and sorted(set(body.allowed_token_ids))
    if "prediction" in options:  # Once for all choices, and only as far as an output can follow it.
        text = options["prediction"][: 16 * llm.max_seq_len]
        tokens = llm.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        options["prediction"] = tokens[: llm.max_seq_len]
    params = SamplingParams(**options)
    if max((params.logit_bias or {}).values(), default=0) > limits.MAX_BIAS:
        message = f"each value of logit_bias must be at most {limits.MAX_BIAS}"
        raise ApiError(400, message, param="logit_bias")
    return params
