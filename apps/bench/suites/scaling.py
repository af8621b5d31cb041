"""Whether the work around the model costs more for each token as requests grow. It has no model."""

import random
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from specstep.apps.bench.checkpoints import byte_tokenizer
from specstep.apps.bench.figures import Record, Tables
from specstep.apps.bench.run import Run
from specstep.apps.bench.turns import seconds
from specstep.core.feed import Feed
from specstep.core.request import LlmRequest
from specstep.core.sampling_params import SamplingParams
from specstep.core.scheduled import ScheduledRequests
from specstep.core.text import Detokenizer
from specstep.drafter import NGramDrafter
from specstep.executor import PyExecutor
from specstep.models.paged_cache import PagedCache
from specstep.sampler import TorchSampler

_VOCAB = 256
_PAGE = 16
_FACTOR = 10
_REPEATS = 3

_Texts = list[list[int]]
_tokenizer = cache(byte_tokenizer)


def measure(run: Run) -> None:
    """Times each part at the usual size, with longer texts, and with more of them."""
    length, count = 4 * run.config.max_tokens, 8
    sizes = {"usual": (length, count), "longer": (_FACTOR * length, count)}
    sizes["more"] = (length, _FACTOR * count)

    def time_part(name: str) -> dict[str, float]:
        run.say(f"scaling, {name}")
        return {key: _per_token(_PARTS[name], *size) for key, size in sizes.items()}

    for name in _PARTS:
        run.results.once({"suite": "scaling", "part": name}, partial(time_part, name))


def summarize(records: list[Record]) -> Tables:
    """Gives the larger sizes' cost as a multiple of the usual one."""
    rows = [
        {
            "part": record["part"],
            "microseconds a token": 1e6 * (usual := record["value"]["usual"]),
            f"{_FACTOR} times the length": record["value"]["longer"] / usual,
            f"{_FACTOR} times the requests": record["value"]["more"] / usual,
        }
        for record in records
    ]
    return {"scaling: the cost of a token, and its ratio at larger sizes": rows}


def _per_token(part: Callable[[_Texts], None], length: int, count: int) -> float:
    # Random bytes repeat in short runs and are often invalid UTF-8, which is the costly case.
    generator = random.Random(0)
    texts = [list(generator.randbytes(length)) for _ in range(count)]
    return min(seconds(partial(part, texts)) for _ in range(_REPEATS)) / (length * count)


def _schedule(texts: _Texts) -> None:
    """Runs whole steps, with the cache's bookkeeping and a greedy sampler, but no model."""
    length = len(texts[0])
    engine = _NoModel(length + 1, len(texts))
    args = TorchSampler.Args(
        max_seq_len=engine.max_seq_len,
        max_draft_len=0,
        max_num_sequences=len(texts),
        max_beam_width=1,
        enable_mixed_sampler=True,
    )
    executor = PyExecutor(engine, TorchSampler(args))
    for index, text in enumerate(texts):
        executor.add_request(LlmRequest(index, text[:1], SamplingParams(max_tokens=length)))
    while executor.has_requests:
        executor.step()


def _look_up(texts: _Texts) -> None:
    drafter = NGramDrafter()
    requests = [LlmRequest(index, text[:1]) for index, text in enumerate(texts)]
    scheduled = ScheduledRequests([], requests)
    for tokens in zip(*texts, strict=True):
        for request, token in zip(requests, tokens, strict=True):
            request.tokens.append(token)
        drafter.prepare_draft_tokens(scheduled)


def _detokenize(texts: _Texts) -> None:
    tokenizer = _tokenizer().backend_tokenizer
    detokenizers = [Detokenizer(tokenizer) for _ in texts]
    for tokens in zip(*texts, strict=True):
        for detokenizer, token in zip(detokenizers, tokens, strict=True):
            detokenizer.push(token)


_PARTS = {"scheduling": _schedule, "n-gram lookup": _look_up, "detokenising": _detokenize}


class _NoModel:
    """A `ModelEngine` that keeps pages and returns constant logits."""

    vocab_size = _VOCAB

    def __init__(self, max_seq_len: int, num_requests: int) -> None:
        self.max_seq_len = max_seq_len
        self._cache = PagedCache(num_requests * (max_seq_len // _PAGE + 2), _PAGE)

    def num_cached(self, request_id: int) -> int:
        return self._cache.num_cached(request_id)

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        self._cache.reserve(feeds)
        for feed in feeds:
            self._cache.commit(feed)
        return torch.zeros(sum(feed.num_logits for feed in feeds), _VOCAB)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        self._cache.truncate(request_id, num_tokens)

    def free(self, request_id: int) -> None:
        self._cache.free(request_id)
