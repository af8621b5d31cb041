"""Structured output: JSON schemas, patterns and choices, compiled by llguidance."""

import copy
import functools
import json
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specstep.core.errors import RequestError
from specstep.core.grammar import GrammarLimitError
from specstep.core.sampling_params import GuidedDecodingParams
from specstep.core.text import own_eos
from specstep.models.tokenizer import count_ids
from specstep.sampler.forms import import_llguidance, lark_of, short_cause, unusable

# Forcing would look ahead through all text that has no alternative, however long that takes, and
# then allow one spelling of it, which the request's other options may ban.
_PREAMBLE = '%llguidance {"no_forcing": true}\nstart: '
_CACHED_GRAMMARS = 16

# A long grammar can overflow llguidance's stack or keep it busy for minutes, and a thread cannot be
# stopped. So it is first compiled in a small process, with a quarter of the usual stack.
_TRIAL_CHARACTERS = 4096
_HUGE_NUMBER = re.compile(r"\d{19}|\de\+\d")  # Its conversion to a pattern may never end.
_TOKEN_ID = re.compile(r"<\[[\d,-]+\]>")
_TRIAL = """
import resource, sys, threading, llguidance
resource.setrlimit(resource.RLIMIT_CPU, (2, 2))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2 << 20)
arguments = llguidance.LLTokenizer("byte"), sys.stdin.buffer.read().decode()
threading.Thread(target=lambda: llguidance.LLMatcher(*arguments).compute_bitmask()).start()
"""


class GrammarCompiler:
    """Makes grammars for one model, and keeps the latest compiled. Any thread may call it.

    Args:
        tokenizer: The model's transformers tokenizer.
        eos_token_ids: The tokens that may end an output once it has its form; by default the
            tokenizer's EOS.
    """

    def __init__(self, tokenizer: Any, eos_token_ids: Collection[int] | None = None) -> None:
        if eos_token_ids is None:
            eos_token_ids = own_eos(tokenizer)
        self._tokenizer = tokenizer
        self._eos_token_ids = list(eos_token_ids)
        self._vocabulary: Any = None
        self._lock = threading.Lock()
        build = functools.partial(GrammarCompiler._build_matcher, weakref.proxy(self))
        self._matcher_for = functools.lru_cache(_CACHED_GRAMMARS)(build)

    def compile(
        self, guide: GuidedDecodingParams, stop_token_ids: Collection[int] | None = None
    ) -> "GuidedGrammar":
        """Returns a grammar for one request, to pass as `LlmRequest(grammar=...)`.

        Args:
            guide: The form that the output must have.
            stop_token_ids: The request's own, which are also allowed wherever EOS is.

        Raises:
            RequestError: The form is bad or too complex, or llguidance is not installed.
        """
        matcher = self._matcher_for(*lark_of(guide))
        size = self.vocabulary().vocab_size - 1
        return GuidedGrammar(matcher, size, self._eos_token_ids, stop_token_ids or ())

    def vocabulary(self) -> Any:
        """Returns llguidance's tokenizer, which the first call takes about a second to build."""
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = self._read_vocabulary()
            return self._vocabulary

    def _read_vocabulary(self) -> Any:
        llguidance = import_llguidance()
        if self._tokenizer is None:
            raise RequestError("guided_decoding needs a model with a tokenizer")
        try:
            description = json.loads(self._tokenizer.backend_tokenizer.to_str())
            description |= {"padding": None, "truncation": None}
            # llguidance gets an EOS of its own, one id past the real ones. Its place in a mask says
            # whether the output may end, whichever tokens the model ends with, if it has any.
            size = count_ids(self._tokenizer)
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            end = {"id": size, "content": "<|end of grammar|>", "special": True, **flags}
            description["added_tokens"].append(end)
            return llguidance.LLTokenizer(json.dumps(description), eos_token=size)
        except (AttributeError, ValueError) as error:
            raise RequestError(f"guided_decoding cannot use this tokenizer: {error}") from None

    def _build_matcher(self, kind: str, source: str) -> Any:
        llguidance = import_llguidance()
        lark = _PREAMBLE + source
        is_risky = len(lark) > _TRIAL_CHARACTERS or _HUGE_NUMBER.search(lark)
        if is_risky and not _survives_trial(lark):
            raise unusable(kind, "it is too complex to compile")
        matcher = llguidance.LLMatcher(self.vocabulary(), lark, log_level=0)
        matcher.compute_bitmask()  # Some faults only show in the first mask.
        if matcher.is_error():
            raise unusable(kind, matcher.get_error())
        return matcher


class GuidedGrammar:
    """One request's place in a compiled grammar. See `specstep.core.grammar.Grammar`.

    The matcher runs ahead along the drafts and keeps their masks, so that verifying reuses what
    drafting computed. It rolls back only when a token departs from them.
    """

    def __init__(
        self, start: Any, size: int, eos_token_ids: Collection[int], stop_token_ids: Collection[int]
    ) -> None:
        self._start, self._size = start, size
        self._is_end = np.zeros(size, dtype=bool)
        self._is_end[[token for token in (*eos_token_ids, *stop_token_ids) if token < size]] = True
        self._eos = [token for token in eos_token_ids if token < size]
        self._begin()

    def fork(self) -> "GuidedGrammar":
        """Returns a grammar of the same form, at its start."""
        other = copy.copy(self)
        other._begin()
        return other

    @functools.cached_property
    def _matcher(self) -> Any:
        return self._start.deep_copy()

    def _begin(self) -> None:
        vars(self).pop("_matcher", None)
        self._kept: list[int] = []
        self._ahead: list[int] = []
        # Mask `i` follows `_ahead[:i]`, and its extra last place says whether the output may end.
        # It is `None` where the output is over.
        self._masks: list[np.ndarray | None] = []

    def allowed(self, drafts: Sequence[int], first_row: int = 0) -> Tensor:
        """See `Grammar.allowed`."""
        rows = np.ones((len(drafts) + 1 - first_row, self._size), dtype=bool)
        for row in range(len(drafts) + 1):
            mask = self._mask(row)
            if mask is None:
                break
            if row >= first_row:
                rows[row - first_row] = mask[:-1]
            if row == len(drafts) or not self._continues(mask, drafts[row]):
                break
            self._follow(row, drafts[row])
        return torch.from_numpy(rows)

    def may_end_after(self, drafts: Sequence[int]) -> bool:
        """See `Grammar.may_end_after`."""
        for depth, token in enumerate(drafts):
            self._mask(depth)
            self._follow(depth, token)
        mask = self._mask(len(drafts))
        return mask is None or bool(mask[-1])

    def is_complete_after(self, drafts: Sequence[int]) -> bool:
        """See `Grammar.is_complete_after`."""
        for depth, token in enumerate(drafts):
            self._follow(depth, token)
        return len(self._ahead) == len(drafts) and self._is_over()

    def accept(self, token: int) -> bool:
        """See `Grammar.accept`."""
        self._follow(0, token)
        self._kept.append(self._ahead.pop(0))
        del self._masks[:1]
        return not self._ahead and self._is_over()

    def _is_over(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def _continues(self, mask: np.ndarray, token: int) -> bool:
        is_legal = 0 <= token < self._size and bool(mask[token])
        return is_legal and not (self._is_end[token] and mask[-1])

    def _follow(self, depth: int, token: int) -> None:
        """Makes `token` the one at `depth` among those ahead of the output."""
        if self._ahead[depth : depth + 1] == [token]:
            return
        if excess := len(self._ahead) - depth:
            del self._ahead[depth:], self._masks[depth + 1 :]
            # A matcher never leaves an error, but one that a refused draft caused must not count.
            if self._matcher.is_error() or not self._matcher.rollback(excess):
                self._matcher = self._start.deep_copy()
                self._matcher.consume_tokens(self._kept + self._ahead)
        self._matcher.consume_token(token)
        self._ahead.append(token)

    def _mask(self, depth: int) -> np.ndarray | None:
        if depth == len(self._masks):
            self._masks.append(self._compute_mask())
        return self._masks[depth]

    def _compute_mask(self) -> np.ndarray | None:
        matcher = self._matcher
        if self._ahead and self._is_over():
            return None
        bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        if matcher.is_error():
            raise GrammarLimitError(short_cause(matcher.get_error()), len(self._ahead))
        mask = np.unpackbits(bits, count=self._size + 1, bitorder="little").view(bool)
        mask[self._eos] = False  # Unlike a stop token, it is never text.
        if mask[-1]:
            mask[:-1] |= self._is_end
        return mask


def _survives_trial(lark: str) -> bool:
    command = [sys.executable, "-P", "-c", _TRIAL]
    # Its tokenizer has only bytes, and another id would end the trial before it began.
    lark = _TOKEN_ID.sub("<[0]>", lark)
    return subprocess.run(command, input=lark.encode(), capture_output=True).returncode >= 0
