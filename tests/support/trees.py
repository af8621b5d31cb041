"""Random trees of drafts, for attention and for engines."""

from array import array

import torch

from specstep.core.feed import Feed
from specstep.models.batching import Span, flatten_spans


def random_parents(rng, depth, size):
    """Gives `Feed.parents` with a chain of `depth` drafts, and `size` drafts in all."""
    parents = [*range(-1, depth - 1), rng.randrange(-1, depth - 1)]
    return parents + [rng.randrange(-1, node) for node in range(depth + 1, size)]


def lineage(parents, node):
    """Lists a node's ancestors from the top, and then the node."""
    return [] if node == -1 else [*lineage(parents, parents[node]), node]


def tree_feed(request_id, tokens, drafts, parents, **options):
    options = {"num_logits": len(drafts) + 1, **options}
    return Feed(request_id, tokens, len(tokens), drafts, parents=parents, **options)


def tree_batch(start, num_chain_rows, side, pages):
    """Lays out one sequence. A side row is `(position, parent)`, as in `Span.side_rows`."""
    side_rows = [(position, 0, parent) for position, parent in side]
    span = Span(start, [0] * num_chain_rows, None, 0, array("i", pages.tolist()), side_rows)
    return flatten_spans([span], 1, torch.device(pages.device))[1]


def as_chain(past, side, side_qkv, node):
    """Gives the rows of the chain that ends in a side row, from those of the cached positions."""
    path = lineage([parent for _, parent in side], node)
    return torch.cat((past[: side[path[0]][0]], side_qkv[path]))
