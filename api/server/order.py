"""Turns a request's body into jobs for the engine."""

from dataclasses import dataclass
from typing import Any

from specstep.core.sampling_params import GuidedDecodingParams, SamplingParams
from specstep.from_json import read_bias, read_content, read_guide
from specstep.job import Job
from specstep.llm import LLM
from specstep.prompts import Prompt
from specstep.server import limits
from specstep.server.errors import ApiError
from specstep.server.protocol import ChatBody, CompletionBody

Body = ChatBody | CompletionBody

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

    @property
    def num_choices(self) -> int:
        """The number of sequences to generate."""
        return len(self.jobs) * self.body.n


def make_order(llm: LLM, body: Body) -> Order:
    """Tokenises the prompts and compiles any grammar. It may be slow, and raises `ApiError`."""
    try:
        prompts = _prompts(llm, body)
        if not 1 <= len(prompts) * body.n <= limits.MAX_CHOICES:
            message = f"the number of prompts times n must be from 1 to {limits.MAX_CHOICES}"
            raise ApiError(400, message, param="prompt")
        params = _sampling_params(llm, body)
        _check_bias_and_bad_words(params, len(prompts) * body.n)
        create = llm._builder.create
        jobs = [create(one, params, streams=True, cache_salt=body.cache_salt) for one in prompts]
    except ValueError as error:
        code = "context_length_exceeded" if "context limit" in str(error) else None
        raise ApiError(400, str(error), code=code) from None
    _check_logprob_entries(jobs, params, llm.max_seq_len)
    return Order(body, jobs)


def _prompts(llm: LLM, body: Body) -> list[Prompt]:
    if isinstance(body, CompletionBody):
        prompt: Any = body.prompt
        is_single = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
        return [prompt] if is_single else prompt
    conversation = [
        {
            "role": "system" if message.role == "developer" else message.role,
            **message.model_dump(include={"content", "name"} if message.name else {"content"}),
        }
        for message in body.messages
    ]
    return [llm.encode_chat(conversation)]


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
    stop = [body.stop] if isinstance(body.stop, str) else body.stop
    return SamplingParams(
        **options,
        # The pass that scores a prompt always gives a token, which the answer then leaves out.
        max_tokens=1 if max_tokens == 0 else max_tokens,
        stop=list(filter(None, stop)),
        # Without repeats the vocabulary bounds this list, which the engine reads for each choice.
        allowed_token_ids=body.allowed_token_ids and sorted(set(body.allowed_token_ids)),
        logit_bias=_bias(body),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        prediction=_prediction(llm, body),
        guided_decoding=_guide(body),
    )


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


def _check_bias_and_bad_words(params: SamplingParams, num_choices: int) -> None:
    if max((params.logit_bias or {}).values(), default=0) > limits.MAX_BIAS:
        message = f"each value of logit_bias must be at most {limits.MAX_BIAS}"
        raise ApiError(400, message, param="logit_bias")
    if num_choices * sum(map(len, params.bad_words or ())) > limits.MAX_BAD_WORD_CHARACTERS:
        message = (
            "the characters of bad_words times the number of choices must be at most "
            f"{limits.MAX_BAD_WORD_CHARACTERS}"
        )
        raise ApiError(400, message, param="bad_words")


def _check_logprob_entries(jobs: list[Job], params: SamplingParams, max_seq_len: int) -> None:
    """Bounds what many choices may collect. One choice is bounded by the context."""
    if len(jobs) * params.n == 1:
        return
    entries = 0
    for job in jobs:
        length = len(job.submission.token_ids)
        if params.logprobs is not None:
            room = min(params.max_tokens or max_seq_len, max_seq_len - length)
            entries += params.n * room * (params.logprobs + 1)
        if params.prompt_logprobs is not None:
            entries += params.n * length * (params.prompt_logprobs + 1)
    if entries > limits.MAX_LOGPROB_ENTRIES:
        message = (
            f"the answer could hold {entries} logprobs, and the limit is "
            f"{limits.MAX_LOGPROB_ENTRIES}; lower n, max_tokens or logprobs"
        )
        raise ApiError(400, message, param="logprobs")
