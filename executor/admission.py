"""Turns prompts and conversations into checked requests."""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from specstep.core.errors import RequestError
from specstep.core.processors import stateful_ids
from specstep.core.request import LlmRequest
from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import bad_value, check_text, check_token_ids
from specstep.executor.job import Job, Submission
from specstep.executor.py_executor import PyExecutor
from specstep.models.checkpoint import Checkpoint
from specstep.sampler.grammar import GrammarCompiler

Prompt: TypeAlias = str | Sequence[int]

# No text comes near this average, so a longer prompt is refused without being tokenised.
_MAX_CHARACTERS_PER_TOKEN = 128
_FIRST_CHARACTERS_PER_TOKEN = 6
_CUT_TOKENS = 64  # Cutting a text within a word gives fewer tokens more than this.


def without_shared_state(each: Sequence[Any]) -> list[Any]:
    """Turns drafts off where prompts, or a prompt's samples, share a processor that may have state.

    It must see their tokens in turn, as in plain decoding, and drafts would let one run ahead.
    """
    valid = [params for params in each if isinstance(params, SamplingParams)]
    users: Counter[int] = Counter()
    for params in valid:
        users.update(dict.fromkeys(stateful_ids(params.logits_processor), params.n))
    shared = {
        id(params): params
        for params in valid
        if params.draft_len != 0
        and any(users[i] > 1 for i in stateful_ids(params.logits_processor))
    }
    plain = {key: dataclasses.replace(params, draft_len=0) for key, params in shared.items()}
    return [plain.get(id(params), params) for params in each]


class JobBuilder:
    """Makes jobs for one model. It is safe to call from any thread.

    Args:
        checkpoint: The target, for its tokenizer and end tokens.
        executor: Checks that requests suit the model.
        shares_prefixes: Whether different prompts may share cached prefixes.
    """

    def __init__(self, checkpoint: Checkpoint, executor: PyExecutor, shares_prefixes: bool) -> None:
        self._checkpoint = checkpoint
        self._executor = executor
        self._shares_prefixes = shares_prefixes
        self.grammars = GrammarCompiler(checkpoint.tokenizer, checkpoint.eos_token_ids)
        self._next_id = 0
        self._id_lock = threading.Lock()

    def create(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        *,
        streams: bool,
        cache_salt: str | None = None,
        beside: Job | None = None,
    ) -> Job:
        """Makes a job, or raises a `ValueError` that says what is wrong with the prompt.

        Args:
            prompt: Text or token ids.
            params: Greedy if `None`.
            streams: Whether each step publishes a part.
            cache_salt: Only prompts with the same salt share cached prefixes.
            beside: An earlier job of the same caller, with which it shares its turn in the queue.
        """
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise bad_value("params", params, "a SamplingParams")
        text = prompt if isinstance(prompt, str) else None
        if text is None:
            token_ids = list(check_token_ids("the prompt", prompt))
        else:
            encode = partial(self.tokenizer().encode, add_special_tokens=True, verbose=False)
            token_ids = self.encode(text, encode, params)
        if (kept := self.num_kept(params)) and kept < len(token_ids):
            text, token_ids = None, token_ids[-kept:]
        with self._id_lock:
            request_id, self._next_id = self._next_id, self._next_id + params.n
        [params] = without_shared_state([params])
        group = beside.submission.group if beside else request_id
        submission = Submission(request_id, text, token_ids, params, cache_salt, group)
        return self.build(submission, streams=streams)

    def build(self, submission: Submission, *, streams: bool) -> Job:
        """Makes the requests of a submission."""
        params, grammar = submission.params, None
        if params.guided_decoding:
            ends = (*(params.stop_token_ids or ()), *params.own_end_ids)
            grammar = self.grammars.compile(params.guided_decoding, ends)
        salt: str | None = f"shared:{submission.cache_salt or ''}"
        if not self._shares_prefixes:
            salt = f"samples:{submission.request_id}" if params.n > 1 else None
        first = LlmRequest(
            submission.request_id,
            submission.token_ids,
            params,
            eos_token_ids=self._checkpoint.eos_token_ids,
            tokenizer=self._checkpoint.tokenizer,
            sample_index=0,
            cache_salt=salt,
            grammar=grammar,
        )
        first.group, first.tenant = submission.group, submission.cache_salt
        self._executor.check_request(first)
        later = [first.fork(index, grammar and grammar.fork()) for index in range(1, params.n)]
        return Job(submission, [first, *later], streams)

    def num_kept(self, params: SamplingParams) -> int | None:
        """Returns the number of tokens to which a prompt is truncated, if it ever is."""
        kept, limit = params.truncate_prompt_tokens, self._executor.max_seq_len
        if kept != -1:
            return kept if kept and kept <= limit else None
        wanted = 1 if params.max_tokens is None else params.max_tokens
        if wanted >= limit:
            raise RequestError(
                f"max_tokens={wanted} leaves no room for a prompt in the context limit of {limit}"
            )
        return limit - wanted

    def encode(
        self, text: str, encode: Callable[[str], list[int]], params: SamplingParams
    ) -> list[int]:
        """Tokenises a text; of a long one, only enough to refuse it or to truncate it."""
        kept = self.num_kept(params)
        if kept is None:
            self.check_text(text)
            return encode(text)
        check_text("the prompt", text)
        length = (kept + _CUT_TOKENS) * _FIRST_CHARACTERS_PER_TOKEN
        while 2 * length < len(text):
            if len(token_ids := encode(text[-length:])) > kept + _CUT_TOKENS:
                return token_ids
            length *= 2
        return encode(text) if text else []

    def check_text(self, text: str) -> None:
        """Refuses a text that is far too long, by tokenising no more of its start than shows it."""
        if not text:
            raise RequestError("the prompt is empty")
        self.check_characters(len(text))
        check_text("the prompt", text)
        most = self._executor.max_seq_len + _CUT_TOKENS
        end = most * _FIRST_CHARACTERS_PER_TOKEN
        while 2 * end < len(text):
            if len(self.tokenizer().encode(text[:end], verbose=False)) > most:
                raise self._too_long(len(text))
            end *= 2

    def check_characters(self, count: int) -> None:
        """Refuses a prompt of so many characters that it cannot fit."""
        if count > self._executor.max_seq_len * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(count)

    def _too_long(self, characters: int) -> RequestError:
        return RequestError(
            f"the prompt has {characters} characters, too many for the context limit of "
            f"{self._executor.max_seq_len} tokens"
        )

    def tokenizer(self) -> Any:
        """Returns the target's tokenizer, or raises `RequestError` if it has none."""
        if self._checkpoint.tokenizer is None:
            raise RequestError(f"{self._checkpoint.name} has no tokenizer; send token ids")
        return self._checkpoint.tokenizer
