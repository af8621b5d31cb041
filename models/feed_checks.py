"""Refuses feeds that would take a model outside its tensors."""

from collections.abc import Sequence

from torch import Tensor

from specstep.core.errors import RequestError
from specstep.core.feed import Feed
from specstep.models.engine import ModelEngine


def check_feeds(engine: ModelEngine, feeds: Sequence[Feed]) -> None:
    """Raises `RequestError` for a bad sequence, and `ValueError` for a pass that makes no sense."""
    if len({feed.request_id for feed in feeds}) < len(feeds):
        raise ValueError("a pass cannot have two feeds with the same request_id")
    for feed in feeds:
        _check(engine, feed)


def drafts_on_device(feed: Feed) -> bool:
    """Says whether the feed's drafts stay unread on a device. A tree's are always read."""
    return isinstance(feed.drafts, Tensor) and not feed.drafts.is_cpu and feed.parents is None


def _check_tree(engine: ModelEngine, feed: Feed, parents: Sequence[int]) -> None:
    if not getattr(engine, "runs_side_drafts", False):
        raise ValueError("this engine cannot run side drafts")
    is_ordered = all(-1 <= parent < node for node, parent in enumerate(parents))
    if len(parents) != len(feed.drafts) or not is_ordered:
        raise ValueError(
            f"request {feed.request_id} has the parents {list(parents)}, but each of its "
            f"{len(feed.drafts)} drafts needs -1 or an earlier draft"
        )
    if feed.num_logits < feed.num_side_drafts:
        raise ValueError(
            f"request {feed.request_id} wants logits for {feed.num_logits} tokens, "
            f"but each of its {feed.num_side_drafts} side drafts has them"
        )
    if (last := max(feed.side_positions(), default=0)) >= engine.max_seq_len:
        raise RequestError(
            f"request {feed.request_id} has a side draft at position {last}, "
            f"beyond the limit of {engine.max_seq_len} tokens"
        )


def _check(engine: ModelEngine, feed: Feed) -> None:
    length, cached = feed.length, engine.num_cached(feed.request_id)
    if length > engine.max_seq_len:
        raise RequestError(
            f"request {feed.request_id} has {length} tokens, "
            f"more than the limit of {engine.max_seq_len}"
        )
    if not 0 <= feed.num_tokens <= len(feed.tokens):
        raise ValueError(f"num_tokens is {feed.num_tokens}, with {len(feed.tokens)} tokens")
    if feed.parents is not None:
        _check_tree(engine, feed, feed.parents)
    if not 0 <= feed.num_logits - feed.num_side_drafts <= length - cached:
        raise ValueError(
            f"request {feed.request_id} wants logits for {feed.num_logits} of {length} tokens, "
            f"but {cached} are cached; truncate it first"
        )
    known = (
        feed.tokens[cached : feed.num_tokens] if drafts_on_device(feed) else feed.missing(cached)
    )
    if known and not 0 <= min(known) <= max(known) < engine.vocab_size:
        token = next(token for token in known if not 0 <= token < engine.vocab_size)
        raise RequestError(
            f"request {feed.request_id} has the token id {token}, "
            f"outside the vocabulary of {engine.vocab_size}"
        )
