"""What `LLM` returns."""

from dataclasses import dataclass

from specstep.core.results import FinishReason, SpeculationStats, TokenLogprobs, TokenSource


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One sample of a prompt. In a stream, it holds only what is new since the last one.

    Attributes:
        index: Which of the `n` samples this is.
        text: The output, without any stop string or stop token.
        token_ids: The output's tokens, the one that ended it included.
        logprobs: For each token, a dict from token id to `Logprob`; `None` unless asked for.
        token_sources: For each token, whether it is an `"accepted"` draft, a `"corrected"` one,
            the `"bonus"` after a whole draft, or `"plain"` where there was no draft.
        finish_reason: `"stop"`, `"length"`, `"abort"` or `"error"`; `None` while it runs.
        stop_reason: The stop string or stop token that ended it.
        error: The cause of an `"error"`.
    """

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    token_sources: list[TokenSource]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    error: str | None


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
    """

    request_id: int
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None
    outputs: list[CompletionOutput]
    speculation: SpeculationStats
    finished: bool
