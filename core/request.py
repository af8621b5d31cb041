"""A request's state, and the stop rules."""

import copy
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from specstep.core.errors import RequestError
from specstep.core.feed import Alternate, Feed
from specstep.core.grammar import Grammar
from specstep.core.results import (
    FinishReason,
    PyResult,
    SpeculationStats,
    TokenLogprobs,
    TokenSource,
)
from specstep.core.sampling_params import SamplingParams
from specstep.core.text import OutputText, Tokenizer, own_eos
from specstep.core.token_hash import extend_hash
from specstep.core.validation import check_int, check_token_ids
from specstep.core.watched_list import WatchedList


class LlmRequest:
    """One sequence being generated.

    Args:
        request_id: Unique among the requests that share an engine.
        prompt_token_ids: At least one token.
        sampling_params: Greedy by default.
        eos_token_ids: The model's end-of-sequence tokens; by default the tokenizer's, if any.
        tokenizer: Needed for `text`, and for options given as strings.
        sample_index: Which of a prompt's `n` samples this is. It must be given if `n` is above 1.
        return_generation_logits: Keeps each token's logits in `py_result.generation_logits`.
        cache_salt: Requests with the same salt may share cached prefixes; `None` shares nothing.
        grammar: Enforces `sampling_params.guided_decoding`.

    Attributes:
        tokens: The prompt and the output so far.
        first_counted: The place in `tokens` from which the presence and frequency penalties count.
        group: Requests of one caller have the same. A scheduler lets no group shut out the others.
        draft_tokens: The drafts that the next step verifies, and thereby uses up: a list, or a
            `[k]` int64 tensor that stays on a GPU.
        draft_logits: `[k, vocab]` raw logits that they were drawn from, or `None`.
        drawn_tokens: What a sampler has drawn for the next step.
        drafts_were_replaced: Whether the drafts were changed after their logits were set.
        drafts_are_predicted: Whether the drafts are copied from `sampling_params.prediction`.
        verified_drafts: The drafts of the last step.
        speculation: How well all drafts have fared.
        prediction_speculation: The same for those copied from the prediction.
        py_num_accepted_draft_tokens: The drafts that the last step kept.
        alternates: Other guesses at this step's drafts, which `draft_len="auto"` adds.
        took_alternate: Whether the last step kept one of them, after those drafts.
        max_drafts: The most drafts that a scheduler has room for in this step, if it says.
        context_chunk: The positions that this step runs, while a prompt is fed in chunks.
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
        self.cache_salt = cache_salt
        self.grammar = grammar
        self.tokens = list(check_token_ids("the prompt", prompt_token_ids))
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
        # A grammar can only end with an EOS token, so `ignore_eos` does not apply under one.
        eos = () if params.ignore_eos and grammar is None else eos_token_ids
        self.end_token_ids = frozenset((*eos, *(params.stop_token_ids or ())))
        self.bad_word_ids = _encode_bad_words(params, tokenizer)
        self.prediction_ids = _encode_prediction(params, tokenizer)
        self.output_text = _start_text(params, tokenizer, self.tokens)
        self._scores_prompt = params.prompt_logprobs is not None
        self._begin_output(return_generation_logits)

    def _begin_output(self, return_generation_logits: bool) -> None:
        self.draft_tokens: list[int] | Tensor = []
        self.draft_logits: Tensor | None = None
        self.drawn_tokens: list[int | Tensor] = []
        self.drafts_are_predicted = self.drafts_were_replaced = False
        self.verified_drafts: list[int] | Tensor = []
        self._verified_logits: Tensor | None = None
        self._shows_verified = False
        self._target_probs: Tensor | Callable[[], Tensor] | None = None
        self.py_num_accepted_draft_tokens = 0
        self.alternates: Sequence[Alternate] = ()
        self.took_alternate = False
        self.py_result = PyResult(return_generation_logits)
        self.speculation = SpeculationStats()
        self.prediction_speculation = SpeculationStats()
        self.max_drafts: int | None = None
        self.context_chunk: range | None = None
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
        other._begin_output(self.return_generation_logits)
        return other

    @property
    def py_request_id(self) -> int:
        """`request_id`, under TensorRT-LLM's name."""
        return self.request_id

    @property
    def return_generation_logits(self) -> bool:
        """Whether `py_result.generation_logits` is kept."""
        return self.py_result.return_generation_logits

    @return_generation_logits.setter
    def return_generation_logits(self, keep: bool) -> None:
        self.py_result.return_generation_logits = keep

    @property
    def py_draft_tokens(self) -> list[int]:
        """This step's drafts. Reading them waits for a GPU that still holds them.

        A step uses them up. They can be read until the next step asks for `feed` or `num_logits`.
        """
        is_used = self.shows_used_drafts
        drafts = self.verified_drafts if is_used else self.draft_tokens
        listed = drafts.tolist() if isinstance(drafts, Tensor) else drafts
        is_watched = is_used or self.draft_logits is not None
        return WatchedList(listed, self._take_edited_drafts) if is_watched else listed

    @py_draft_tokens.setter
    def py_draft_tokens(self, tokens: Sequence[int] | Tensor | None) -> None:
        self._take_edited_drafts([])
        on_device = isinstance(tokens, Tensor) and tokens.device.type != "cpu"
        if isinstance(tokens, Tensor):
            self.draft_tokens = tokens.long() if on_device else tokens.tolist()
        else:
            self.draft_tokens = [] if tokens is None else list(tokens)

    @property
    def py_draft_logits(self) -> Tensor | None:
        """The `[k, vocab]` raw logits that `py_draft_tokens` were drawn from, or `None`."""
        is_used = self.shows_used_drafts and self.draft_logits is None
        return self._verified_logits if is_used else self.draft_logits

    @py_draft_logits.setter
    def py_draft_logits(self, logits: Tensor | None) -> None:
        self.draft_logits, self._verified_logits = logits, None
        if self.drafts_were_replaced:
            self.drafts_were_replaced, self.drawn_tokens = False, []

    @property
    def shows_used_drafts(self) -> bool:
        """Whether `py_draft_tokens` are still the last step's."""
        return self._shows_verified and not len(self.draft_tokens)

    @property
    def py_target_probs(self) -> Tensor | None:
        """The last step's `[k + 1, vocab]` target probabilities after all options.

        The sampler leaves a function here, which runs when they are first read.
        """
        if callable(self._target_probs):
            self._target_probs = self._target_probs()
        return self._target_probs

    @py_target_probs.setter
    def py_target_probs(self, probs: Tensor | Callable[[], Tensor] | None) -> None:
        self._target_probs = probs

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
        self._hide_used_drafts()
        rows = len(self.context_chunk or self.tokens) if self.wants_prompt_logits else 1
        return rows + len(self.draft_tokens)

    def get_tokens(self, beam: int = 0) -> list[int]:
        """Returns a copy of the prompt and the output. There is only beam 0."""
        return self.tokens.copy()

    def feed(self) -> Feed:
        """Describes what the target engine must run for this request in this step."""
        end = self.context_chunk.stop if self.context_chunk else len(self.tokens)
        return Feed(
            self.request_id,
            self.tokens,
            end,
            self.draft_tokens,
            self.num_logits,
            cache_salt=self.cache_salt,
            alternates=self.alternates,
        )

    def room_for_drafts(self, max_seq_len: int = sys.maxsize) -> int:
        """Counts the drafts that fit this step, beside the token that the target adds."""
        params = self.sampling_params
        limits = [max_seq_len - len(self.tokens) - 1, params.draft_len, self.max_drafts]
        if params.max_tokens is not None:
            limits.append(params.max_tokens - self.num_output_tokens - 1)
        return max(min(limit for limit in limits if limit is not None), 0)

    def clear_drafts(self) -> None:
        """Forgets the drafts and their logits."""
        self._use_up_drafts()
        self._hide_used_drafts()
        self.alternates = ()

    def drop_logits(self) -> None:
        """Lets go of the last step's rows, which may hold a whole batch's in memory."""
        self.py_target_probs = self.py_draft_logits = None

    def count_drawn(self) -> int:
        """Counts the first drafts that a sampler drew. Those on a GPU are not looked at."""
        drafts, drawn = self.draft_tokens, self.drawn_tokens
        if isinstance(drafts, Tensor) and not drafts.is_cpu:
            return min(len(drafts), len(drawn))
        return [*map(operator.eq, drafts, map(int, drawn)), False].index(False)

    def ends_with(self, drafts: Sequence[int], max_seq_len: int) -> bool:
        """Says whether a stop rule would end the request if it kept these legal drafts."""
        trial = copy.copy(self)
        trial.tokens, trial.grammar, text = self.tokens.copy(), None, self.output_text
        trial.output_text = text.fork() if text and self.sampling_params.stop else None
        for depth, token in enumerate(drafts):
            trial._add_token(token, max_seq_len, self._is_end(token, drafts[:depth]))
        return trial.is_finished or bool(self.grammar and self.grammar.is_complete_after(drafts))

    def num_kept_of(self, drafts: list[int] | Tensor) -> int:
        """Counts what the last step kept of a drafter's own `drafts`; 0 if others replaced them."""
        were_verified = drafts is self.verified_drafts or drafts is self.draft_tokens
        return self.py_num_accepted_draft_tokens if were_verified else 0

    def add_step(
        self, tokens: Sequence[int], max_seq_len: int, logprobs: Sequence[TokenLogprobs] = ()
    ) -> int:
        """Appends one step's tokens, up to the first at which plain decoding would stop.

        Args:
            tokens: The accepted drafts and then the target's own token.
            max_seq_len: The context limit.
            logprobs: One entry for each token, if the request asked for them.

        Returns:
            The number of tokens appended.
        """
        num_drafts, num_accepted = len(self.draft_tokens), len(tokens) - 1
        last: TokenSource = "corrected" if num_accepted < num_drafts else "bonus"
        kept = 0
        if self.sampling_params.max_tokens == 0:
            self.finish("length")
        while kept < len(tokens) and not self.is_finished:
            source = "accepted" if kept < num_accepted else last if num_drafts else "plain"
            self.py_result.token_sources.append(source)
            self._add_token(tokens[kept], max_seq_len, self._is_end(tokens[kept]))
            kept += 1
        self.py_result.logprobs.extend(logprobs[:kept])
        self.context_chunk = None
        self.took_alternate = False
        self.py_num_accepted_draft_tokens = min(kept, num_accepted)
        step = SpeculationStats(num_drafts, self.py_num_accepted_draft_tokens, 1)
        self.speculation += step
        if self.drafts_are_predicted:
            self.prediction_speculation += step
        self.verified_drafts, self._verified_logits = self.draft_tokens, self.draft_logits
        self._use_up_drafts()
        self._shows_verified = True
        return kept

    @contextmanager
    def past_alternate(self) -> Iterator[None]:
        """Makes a plain step within the block count as the end of the step before it.

        That step's correction was one of its alternates, and so turns into an accepted draft.
        """
        drafts = self.verified_drafts, self._verified_logits, self.alternates
        outcome = self.py_num_accepted_draft_tokens, self._target_probs
        length = len(self.tokens)
        self.clear_drafts()
        yield
        self.verified_drafts, self._verified_logits, self.alternates = drafts
        self.py_num_accepted_draft_tokens, self._target_probs = outcome
        if len(self.tokens) > length:
            self.took_alternate = True
            self.py_result.token_sources[-2:] = "accepted", "bonus"
            self.speculation += SpeculationStats(accepted=1, steps=-1)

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

    def _use_up_drafts(self) -> None:
        self.draft_tokens, self.draft_logits, self.drawn_tokens = [], None, []
        self.drafts_are_predicted = self.drafts_were_replaced = False

    def _take_edited_drafts(self, drafts: list[int]) -> None:
        # Even if they are equal: a test that is chosen by the tokens drawn is biased too.
        self.drafts_were_replaced |= self.draft_logits is not None and len(self.draft_tokens) > 0
        self._hide_used_drafts()
        self.draft_tokens = drafts

    def _hide_used_drafts(self) -> None:
        self._shows_verified, self._verified_logits = False, None

    def _is_end(self, token: int, drafts: Sequence[int] = ()) -> bool:
        grammar = self.grammar
        return token in self.end_token_ids and (grammar is None or grammar.may_end_after(drafts))

    def _add_token(self, token: int, max_seq_len: int, is_end: bool) -> None:
        self.tokens.append(token)
        params = self.sampling_params
        if is_end:
            self.stop_reason = token if token in (params.stop_token_ids or ()) else None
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


@dataclass
class ScheduledRequests:
    """One step's requests, in the order of their rows of logits.

    Attributes:
        context_requests: Those whose prompt is being fed.
        generation_requests: Those that have a token already, and may get drafts.
    """

    context_requests: list[LlmRequest] = field(default_factory=list)
    generation_requests: list[LlmRequest] = field(default_factory=list)

    @property
    def batch_size(self) -> int:
        """The number of requests."""
        return len(self.context_requests) + len(self.generation_requests)

    def all_requests(self) -> list[LlmRequest]:
        """Lists the context requests and then the generation requests."""
        return [*self.context_requests, *self.generation_requests]


def _require(tokenizer: Tokenizer | None, option: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(f"{option} needs a tokenizer: pass LlmRequest(tokenizer=...)")
    return tokenizer


def _start_text(
    params: SamplingParams, tokenizer: Tokenizer | None, prompt: list[int]
) -> OutputText | None:
    if tokenizer is None and not params.stop:
        return None
    return OutputText(_require(tokenizer, "stop"), prompt, params.stop or ())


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
