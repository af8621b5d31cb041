"""A request's state, and the stop rules."""

import copy
import sys
from collections.abc import Collection, Sequence
from functools import partial

from specstep.core.errors import RequestError
from specstep.core.feed import Feed
from specstep.core.grammar import Grammar
from specstep.core.results import (
    FinishReason,
    PyResult,
    SpeculationStats,
    TokenLogprobs,
    TokenSource,
)
from specstep.core.sampling_params import SamplingParams
from specstep.core.step import NO_DRAFT
from specstep.core.step_views import StepViews
from specstep.core.text import OutputText, Tokenizer, own_eos
from specstep.core.token_hash import extend_hash
from specstep.core.tree import check_parents
from specstep.core.validation import check_int, check_token_ids


class LlmRequest(StepViews):
    """One sequence being generated.

    Args:
        request_id: Unique among the requests that share an engine.
        prompt_token_ids: At least one token.
        sampling_params: Greedy by default.
        eos_token_ids: The model's end-of-sequence tokens; by default the tokenizer's, if any.
        tokenizer: Needed for `text`, and for options given as strings.
        sample_index: Which of a prompt's `n` samples this is. It must be given if `n` is above 1.
        return_generation_logits: Keeps each token's logits in `py_result.generation_logits`, as
            the option of that name does.
        cache_salt: Requests with the same salt may share cached prefixes; `None` shares nothing.
        grammar: Enforces `sampling_params.guided_decoding`.

    Attributes:
        tokens: The prompt and the output so far.
        first_counted: The place in `tokens` from which the presence and frequency penalties count.
        group: Requests of one caller have the same. A scheduler lets no group shut out the others.
        tenant: Only requests with the same may copy drafts from one another.
        speculation: How well all drafts have fared.
        prediction_speculation: The same for those copied from the prediction.
        num_disputes: The steps in which ranks have had different drafts for it.
        started_at: The `time.monotonic()` at which an executor first ran it, or `None`.
        num_cached_tokens: The tokens of its prompt that were then in the prefix cache.
        finish_reason: `None` until the request ends.
        stop_reason: The stop string or stop token that ended it.
        error: Why it ended with `"error"`.
    """

    def __init__(
        self,
        request_id: int,
        prompt_token_ids: Sequence[int],
        sampling_params: SamplingParams | None = None,
        *,
        eos_token_ids: Collection[int] | None = None,
        tokenizer: Tokenizer | None = None,
        sample_index: int | None = None,
        return_generation_logits: bool = False,
        cache_salt: str | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        params = sampling_params or SamplingParams()
        self.request_id = request_id
        self.sampling_params = params
        self.sample_index = check_int("sample_index", sample_index or 0)
        self.group: int | None = None
        self.tenant = cache_salt
        self.cache_salt = cache_salt
        self.grammar = grammar
        self.tokens = list(check_token_ids("the prompt", prompt_token_ids))
        if (kept := params.truncate_prompt_tokens or 0) > 0:
            del self.tokens[:-kept]
        self.prompt_len = len(self.tokens)
        self.first_counted = self.prompt_len
        self._hash = self._num_hashed = 0
        if not self.tokens:
            raise RequestError("the prompt is empty")
        if params.n > 1 and sample_index is None:
            raise RequestError(
                f"an LlmRequest is one sample, but n is {params.n}: "
                "make one for each sample, with its sample_index"
            )
        if params.guided_decoding and grammar is None:
            raise RequestError("guided_decoding needs a grammar: pass LlmRequest(grammar=...)")

        if eos_token_ids is None:
            eos_token_ids = own_eos(tokenizer)
        # A grammar can only end with an EOS token, so no option takes the model's away under one.
        eos = (*eos_token_ids, *params.own_end_ids)
        if grammar is None and (params.ignore_eos or params.end_id is not None):
            eos = () if params.ignore_eos else params.own_end_ids
        self.end_token_ids = frozenset((*eos, *(params.stop_token_ids or ())))
        self.bad_word_ids = _encode_bad_words(params, tokenizer)
        self.prediction_ids = _encode_prediction(params, tokenizer)
        self.output_text = _start_text(params, tokenizer, self.tokens)
        self._scores_prompt = params.prompt_logprobs is not None
        self.return_generation_logits = return_generation_logits or params.return_generation_logits
        self._begin_output()

    def _begin_output(self) -> None:
        self.py_result = PyResult()
        self.speculation = SpeculationStats()
        self.prediction_speculation = SpeculationStats()
        self.num_disputes = self.num_cached_tokens = 0
        self.started_at: float | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.error: str | None = None

    def fork(self, sample_index: int, grammar: Grammar | None) -> "LlmRequest":
        """Makes a later sample of a first one that has not run, which alone scores the prompt."""
        self._extend_hash()
        other = copy.copy(self)
        other.request_id, other.sample_index = self.request_id + sample_index, sample_index
        other.tokens, other.grammar, other._scores_prompt = self.tokens.copy(), grammar, False
        other.output_text = self.output_text and self.output_text.fork()
        other._begin_output()
        return other

    @property
    def prompt_token_ids(self) -> list[int]:
        """A copy of the prompt."""
        return self.tokens[: self.prompt_len]

    @property
    def output_token_ids(self) -> list[int]:
        """A copy of the output so far."""
        return self.tokens[self.prompt_len :]

    @property
    def num_output_tokens(self) -> int:
        """The length of the output so far."""
        return len(self.tokens) - self.prompt_len

    @property
    def token_hash(self) -> int:
        """The rolling 64-bit hash of `tokens`."""
        self._extend_hash()
        return self._hash

    @property
    def text(self) -> str:
        """The output's text so far; empty without a tokenizer."""
        return "".join(self.output_text.pieces) if self.output_text else ""

    @property
    def is_finished(self) -> bool:
        """Whether the request has ended."""
        return self.finish_reason is not None

    @property
    def is_mid_prompt(self) -> bool:
        """Whether this step's chunk stops short of the last token, and so yields none."""
        return self.context_chunk is not None and self.context_chunk.stop < len(self.tokens)

    @property
    def wants_prompt_logits(self) -> bool:
        """Whether this step needs a row of logits for each prompt position that it runs."""
        return self._scores_prompt and not self.num_output_tokens

    @property
    def num_logits(self) -> int:
        """This step's rows of target logits: one, and one more for each draft or prompt logprob."""
        self.used_draft = NO_DRAFT
        rows = len(self.context_chunk or self.tokens) if self.wants_prompt_logits else 1
        return rows + len(self.draft.tokens)

    def feed(self, hidden_layers: Sequence[int] = ()) -> Feed:
        """Describes what the target must run for this request in this step.

        Args:
            hidden_layers: The drafter's.
        """
        if self.draft.parents is not None:
            check_parents(self.request_id, self.draft.parents, len(self.draft.tokens))
        return Feed(
            self.request_id,
            self.tokens,
            self.context_chunk.stop if self.context_chunk else len(self.tokens),
            self.draft.tokens,
            self.num_logits,
            cache_salt=self.cache_salt,
            parents=self.draft.parents,
            hidden_layers=hidden_layers,
        )

    def last_length(self, max_seq_len: int) -> int:
        """Returns the length at which it ends, if nothing else stops it."""
        max_tokens = self.sampling_params.max_tokens
        return max_seq_len if max_tokens is None else min(self.prompt_len + max_tokens, max_seq_len)

    def room_for_drafts(self, max_seq_len: int = sys.maxsize) -> int:
        """Counts the drafts that fit this step, beside the token that the target adds."""
        room = self.last_length(max_seq_len) - len(self.tokens) - 1
        limits = [room, self.sampling_params.draft_len, self.max_drafts]
        return max(min(limit for limit in limits if limit is not None), 0)

    def ends_with(self, drafts: Sequence[int], max_seq_len: int) -> bool:
        """Says whether a stop rule would end the request if it kept these legal drafts."""
        trial = copy.copy(self)
        trial.tokens, trial.grammar, text = self.tokens.copy(), None, self.output_text
        trial.output_text = text.fork() if text and self.sampling_params.stop else None
        for depth, token in enumerate(drafts):
            trial._add_token(token, max_seq_len, self._is_end(token, drafts[:depth]))
        return trial.is_finished or bool(self.grammar and self.grammar.is_complete_after(drafts))

    def add_step(
        self,
        tokens: Sequence[int],
        max_seq_len: int,
        logprobs: Sequence[TokenLogprobs] = (),
        side_path: Sequence[int] = (),
    ) -> int:
        """Appends one step's tokens, up to the first at which plain decoding would stop.

        Args:
            tokens: The accepted drafts and then the target's own token.
            max_seq_len: The context limit.
            logprobs: One entry for each token, if the request asked for them.
            side_path: The places among the drafts of the last accepted ones, if off the chain.

        Returns:
            The number of tokens appended.
        """
        num_drafts, num_accepted, parents = self.draft.depth, len(tokens) - 1, self.draft.parents
        end = side_path[-1] if side_path else num_accepted - 1
        is_corrected = num_accepted < num_drafts if parents is None else end in parents
        last: TokenSource = "corrected" if is_corrected else "bonus"
        kept = 0
        if self.sampling_params.max_tokens == 0:
            self.finish("length")
        while kept < len(tokens) and not self.is_finished:
            source = "accepted" if kept < num_accepted else last if num_drafts else "plain"
            self.py_result.token_sources.append(source)
            self._add_token(tokens[kept], max_seq_len, self._is_end(tokens[kept]))
            kept += 1
        self.py_result.logprobs.extend(logprobs[:kept])
        step = SpeculationStats(num_drafts, min(kept, num_accepted), 1)
        self.speculation += step
        if self.draft.is_predicted:
            self.prediction_speculation += step
        self._end_step(step.accepted, max(step.accepted - num_accepted + len(side_path), 0))
        return kept

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        """Ends the request, unless it has ended already."""
        if not self.is_finished:
            self.finish_reason, self.error = reason, error
            if self.output_text:
                self.output_text.close()

    def _extend_hash(self) -> None:
        if self._num_hashed > len(self.tokens):
            self._hash = self._num_hashed = 0
        if self._num_hashed < len(self.tokens):
            self._hash = extend_hash(self._hash, self.tokens[self._num_hashed :])
            self._num_hashed = len(self.tokens)

    def _is_end(self, token: int, drafts: Sequence[int] = ()) -> bool:
        grammar = self.grammar
        return token in self.end_token_ids and (grammar is None or grammar.may_end_after(drafts))

    def _add_token(self, token: int, max_seq_len: int, is_end: bool) -> None:
        self.tokens.append(token)
        params = self.sampling_params
        if is_end:
            self.stop_reason = token if token in (params.stop_token_ids or ()) else None
            if self.output_text and params.include_stop_str_in_output:
                self.output_text.push(token, may_stop=False)
            self.finish("stop")
            return
        is_complete = self.grammar is not None and self.grammar.accept(token)
        if self.output_text:
            may_stop = self.num_output_tokens > params.min_tokens
            self.stop_reason = self.output_text.push(token, may_stop=may_stop)
        if self.stop_reason is not None or is_complete:
            self.finish("stop")
        elif self.num_output_tokens == params.max_tokens or len(self.tokens) >= max_seq_len:
            self.finish("length")


def _require(tokenizer: Tokenizer | None, option: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(f"{option} needs a tokenizer: pass LlmRequest(tokenizer=...)")
    return tokenizer


def _start_text(
    params: SamplingParams, tokenizer: Tokenizer | None, prompt: list[int]
) -> OutputText | None:
    if tokenizer is None and not params.stop:
        return None
    return OutputText(_require(tokenizer, "stop"), prompt, params)


def _encode_bad_words(
    params: SamplingParams, tokenizer: Tokenizer | None
) -> tuple[tuple[int, ...], ...]:
    """Encodes each word as it would start a text, follow a space, and follow other text."""
    if not params.bad_words:
        return ()
    encode = partial(_require(tokenizer, "bad_words").encode, add_special_tokens=False)
    # SentencePiece puts a space before a text, so only later in one can a word go without.
    start, spellings = list(encode("\n")), set()
    for word in params.bad_words:
        for spelling in (word, " " + word.lstrip() if word.strip() else word):
            spellings.add(tuple(encode(spelling)))
        later = list(encode("\n" + word))
        if later[: len(start)] == start:
            spellings.add(tuple(later[len(start) :]))
    return tuple(sorted(filter(None, spellings)))


def _encode_prediction(params: SamplingParams, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    prediction = params.prediction
    if isinstance(prediction, str):
        return tuple(_require(tokenizer, "prediction").encode(prediction, add_special_tokens=False))
    return tuple(prediction or ())
