"""Turns a request's body into jobs for the engine."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from specstep.apps.server import limits, sizes
from specstep.apps.server.conversation import ChatFields
from specstep.apps.server.errors import ApiError
from specstep.apps.server.protocol import Body, ChatBody, CompletionBody
from specstep.chat import ChatOptions, ChatTemplate
from specstep.core.sampling_params import SamplingParams
from specstep.executor.admission import Prompt
from specstep.executor.job import Job
from specstep.from_json import FieldError, read_options
from specstep.llm import LLM


def make_jobs(llm: LLM, body: Body, bounds: limits.Bounds) -> list[Job]:
    """Tokenises the prompts and compiles any grammar. It may be slow, and raises `ApiError`."""
    if body.best_of not in (None, 1, body.n):
        raise _unsupported("best_of", "other than 1 or n is not supported")
    with as_bad_request():
        params = _sampling_params(llm, body)
        if isinstance(body, CompletionBody):
            return _jobs(llm, body.prompts, params, body.cache_salt, bounds)
        return [_chat_job(llm, body, params, bounds)]


@contextmanager
def as_bad_request() -> Iterator[None]:
    """Turns the library's refusals into a 400."""
    try:
        yield
    except FieldError as error:
        raise ApiError(400, str(error), param=error.field) from None
    except ValueError as error:
        code = "context_length_exceeded" if "context limit" in str(error) else None
        raise ApiError(400, str(error), code=code) from None


def chat_options(body: ChatFields, template: ChatTemplate) -> ChatOptions:
    """Returns what a body asks of the chat template, or raises `ApiError` or `ValueError`."""
    given = body.model_dump(include={"tools", "tool_choice"}, exclude_none=True)
    variables = _effort_variables(body.reasoning_effort, template) | body.chat_template_kwargs
    return ChatOptions.read(
        **given,
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=variables,
        continue_final_message=body.continue_final_message,
        add_generation_prompt=body.add_generation_prompt,
    )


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


def _chat_job(llm: LLM, body: ChatBody, params: SamplingParams, bounds: limits.Bounds) -> Job:
    chat = llm.chat_jobs
    options, reasoning = chat_options(body, chat.template), chat.template.reasoning
    budget = body.thinking_token_budget
    # One that the answer cannot outlast needs no grammar.
    if budget is not None and budget + 1 < min(params.max_tokens or math.inf, llm.max_seq_len):
        if not reasoning:
            raise _unsupported("thinking_token_budget", "or budget_tokens needs a reasoning_parser")
        options = dataclasses.replace(options, reasoning_budget=budget)
    job = chat.create(body.conversation, params, options, streams=True, cache_salt=body.cache_salt)
    prompt = job.submission.token_ids
    sizes.check_logprob_entries([len(prompt)], params, bounds)
    if reasoning and body.reasoning_effort == "none":
        ending = llm.tokenizer.decode(prompt[-8:]).rstrip()
        if ending.endswith(reasoning.start):
            raise _unsupported("reasoning_effort", "cannot turn off this model's reasoning")
    return job


def _effort_variables(effort: str | None, template: ChatTemplate) -> dict[str, Any]:
    """Sets the switches that a template has for reasoning."""
    if effort is None:
        return {}
    switches = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables = {name: value for name, value in switches.items() if name in template.source}
    if effort != "none" and not (variables or template.reasoning):
        raise _unsupported("reasoning_effort", "or thinking needs a model that reasons")
    return variables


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
