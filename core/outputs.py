"""What `LLM` returns."""

from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from specstep.core.results import FinishReason, SpeculationStats, TokenLogprobs, TokenSource


@dataclass(frozen=True)
class FunctionCall:
    """A function's name, and its arguments as the text of a JSON object."""

    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that a model has made, in OpenAI's shape. A message's `tool_calls` may hold it."""

    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One sample of a prompt. In a stream, it holds only what is new since the last one.

    Attributes:
        index: Which of the `n` samples this is.
        text: The output, without any stop string or stop token; in a chat, also without the
            reasoning and the tool calls.
        token_ids: The output's tokens, the one that ended it included.
        logprobs: For each token, a dict from token id to `Logprob`; `None` unless asked for.
        token_sources: For each token, whether it is an `"accepted"` draft, a `"corrected"` one,
            the `"bonus"` after a whole draft, or `"plain"` where there was no draft.
        finish_reason: `"stop"`, `"length"`, `"tool_calls"`, `"abort"` or `"error"`; `None` while
            it runs.
        stop_reason: The stop string or stop token that ended it.
        error: The cause of an `"error"`.
        tool_calls: The calls that a chat's answer makes.
        reasoning_content: What the model wrote before a chat's answer, if it reasoned.
        num_reasoning_tokens: How many of `token_ids` that took.
        generation_logits: `[tokens, vocab]` on the CPU, the target's raw logits at each token;
            `None` unless asked for, or without a token. In any stream, the new tokens' alone.
    """

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    token_sources: list[TokenSource]
    finish_reason: FinishReason | Literal["tool_calls"] | None
    stop_reason: str | int | None
    error: str | None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_content: str | None = None
    num_reasoning_tokens: int = 0
    generation_logits: Tensor | None = field(default=None, compare=False)
    _old_text: int = field(default=0, repr=False, compare=False)
    _old_tokens: int = field(default=0, repr=False, compare=False)

    @property
    def text_diff(self) -> str:
        """The text that is new since the stream's last part."""
        return self.text[self._old_text :]

    @property
    def token_ids_diff(self) -> list[int]:
        """The tokens likewise."""
        return self.token_ids[self._old_tokens :]

    @property
    def logprobs_diff(self) -> list[TokenLogprobs] | None:
        """Their logprobs."""
        return self.logprobs and self.logprobs[self._old_tokens :]


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """The result for one prompt, or one part of its stream.

    Attributes:
        request_id: Unique among an `LLM`'s prompts.
        prompt: The prompt, if it was given as text.
        prompt_token_ids: The prompt's tokens.
        prompt_logprobs: One entry for each of them, the first `None`; `None` unless asked for.
        outputs: The samples in order. In a stream, those that have something new.
        speculation: Totals so far over all the samples.
        finished: Whether every sample has ended.
        num_cached_tokens: The tokens of the prompt that were found in the prefix cache.
    """

    request_id: int
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None
    outputs: list[CompletionOutput]
    speculation: SpeculationStats
    finished: bool
    num_cached_tokens: int = 0


def add_part(before: RequestOutput | None, part: RequestOutput, n: int) -> RequestOutput:
    """Returns all of a stream of `n` samples up to `part`, given all that came before it."""
    new, outputs = {output.index: output for output in part.outputs}, []
    for index in range(n):
        old = before.outputs[index] if before else _nothing_yet(part.outputs[0], index)
        total = _joined(old, new[index]) if index in new else replace(old, generation_logits=None)
        outputs.append(replace(total, _old_text=len(old.text), _old_tokens=len(old.token_ids)))
    return replace(part, outputs=outputs)


def _joined(old: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    return replace(
        new,
        text=old.text + new.text,
        token_ids=old.token_ids + new.token_ids,
        logprobs=None if new.logprobs is None else (old.logprobs or []) + new.logprobs,
        token_sources=old.token_sources + new.token_sources,
    )


def _nothing_yet(sibling: CompletionOutput, index: int) -> CompletionOutput:
    return CompletionOutput(
        index=index,
        text="",
        token_ids=[],
        logprobs=None if sibling.logprobs is None else [],
        token_sources=[],
        finish_reason=None,
        stop_reason=None,
        error=None,
    )
