"""Turns a request's body into jobs for the engine."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from specstep.apps.server import limits, sizes
from specstep.apps.server.errors import ApiError
from specstep.apps.server.protocol import Body, ChatBody, CompletionBody
from specstep.core.sampling_params import GuidedDecodingParams, SamplingParams
from specstep.executor.admission import Prompt
from specstep.executor.job import Job
from specstep.from_json import read_bias, read_content, read_guide
from specstep.llm import LLM

_SAME_IN_THE_LIBRARY = (
    "n temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty "
    "min_tokens ignore_eos stop_token_ids bad_words logprobs_mode draft_len"
)


@dataclass(frozen=True)
class Order:
    """A checked request.

    Attributes:
        body: What the client sent.
        jobs: One for each prompt.
    """

    body: Body
    jobs: list[Job]


def make_order(llm: LLM, body: Body, bounds: limits.Bounds) -> Order:
    """Tokenises the prompts and compiles any grammar. It may be slow, and raises `ApiError`."""
    if body.best_of not in (None, 1, body.n):
        raise _unsupported("best_of", "other than 1 or n is not supported")
    try:
        params = _sampling_params(llm, body)
        jobs = _jobs(llm, _prompts(llm, body), params, body.cache_salt, bounds)
    except ValueError as error:
        code = "context_length_exceeded" if "context limit" in str(error) else None
        raise ApiError(400, str(error), code=code) from None
    return Order(body, jobs)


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
    options = {name: getattr(body, name) for name in _SAME_IN_THE_LIBRARY.split()}
    max_tokens, prompt_logprobs = body.max_tokens, body.prompt_logprobs
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        max_tokens = body.max_completion_tokens or max_tokens
        logprobs = body.top_logprobs if body.logprobs else None
    else:
        logprobs = body.logprobs
        if body.echo and logprobs is not None:
            prompt_logprobs = max(logprobs, prompt_logprobs or 0)
    if max_tokens == 0:  # The library takes it only from a request that scores its prompt.
        prompt_logprobs = prompt_logprobs or 0
    stop = [body.stop] if isinstance(body.stop, str) else body.stop
    params = SamplingParams(
        **options,
        max_tokens=max_tokens,
        stop=list(filter(None, stop)),
        # Without repeats the vocabulary bounds this list, which the engine reads for each choice.
        allowed_token_ids=body.allowed_token_ids and sorted(set(body.allowed_token_ids)),
        logit_bias=_bias(body),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        prediction=_prediction(llm, body),
        guided_decoding=_guide(body),
    )
    if max((params.logit_bias or {}).values(), default=0) > limits.MAX_BIAS:
        message = f"each value of logit_bias must be at most {limits.MAX_BIAS}"
        raise ApiError(400, message, param="logit_bias")
    return params


def _bias(body: Body) -> dict[int, float]:
    try:
        return read_bias(body.logit_bias or {})
    except ValueError as error:
        raise ApiError(400, str(error), param="logit_bias") from None


def _prediction(llm: LLM, body: Body) -> list[int] | None:
    """Encodes it once for all choices, and only as far as an output could follow it."""
    if body.prediction is None:
        return None
    text = read_content(body.prediction.model_dump()["content"], "")[: 16 * llm.max_seq_len]
    return llm.tokenizer.encode(text, add_special_tokens=False, verbose=False)[: llm.max_seq_len]


def _guide(body: Body) -> GuidedDecodingParams | None:
    given = filter(None, (body.guided_decoding, body.structured_outputs))
    guides = [read_guide(one.model_dump(by_alias=True)) for one in given]
    for name in ("json", "regex", "choice"):
        if (value := getattr(body, f"guided_{name}")) is not None:
            guides.append(GuidedDecodingParams(**{name: value}))
    form = body.response_format
    if form and form.json_schema and form.type != "json_schema":
        message = f"response_format of type {form.type!r} takes no json_schema"
        raise ApiError(400, message, param="response_format")
    if form and form.type == "json_object":
        guides.append(GuidedDecodingParams(json_object=True))
    elif form and form.type == "json_schema":
        if form.json_schema is None or form.json_schema.definition is None:
            raise ApiError(400, "response_format needs json_schema.schema", param="response_format")
        guides.append(GuidedDecodingParams(json=form.json_schema.definition))
    if len(guides) > 1:
        message = "set only one of response_format, structured_outputs and the guided_ fields"
        raise ApiError(400, message)
    return guides[0] if guides else None
