"""The sampling kernels in plain PyTorch: the definition that the fused ones are tested against."""

import math

import torch
from torch import Tensor

from specstep.ops.sampling import philox, rules
from specstep.ops.sampling.interface import (
    PLACEHOLDER_TOKEN_ID,
    Column,
    Drafts,
    DraftSample,
    Flag,
    Rule,
    Status,
    Table,
    TopLogprobs,
)
from specstep.ops.sampling.philox import Purpose


def is_good(rows: Tensor) -> Tensor:
    """Marks the rows without NaN or +inf that have a token."""
    return rows.amax(dim=-1).isfinite()


def filtered_logprobs(rows: Tensor, table: Table) -> Tensor:
    """Applies each entry's filters to its `[entries, steps, vocab]` rows. Bad rows give -inf."""
    scale, log_min_p, top_p = (
        table.floats(column)[:, None, None]
        for column in (Column.SCALE, Column.LOG_MIN_P, Column.TOP_P)
    )
    z = (rows - rows.amax(dim=-1, keepdim=True)) * scale
    z = z.where(z >= log_min_p, -math.inf)
    if table.has_cut:
        top_k = table.ints(Column.TOP_K)[:, None, None]
        order = rows.argsort(dim=-1, descending=True, stable=True)
        in_top_k = (top_k == 0) | (torch.arange(z.shape[-1], device=z.device) < top_k)
        mass = z.gather(-1, order).exp().where(in_top_k, 0).double()
        reached = mass.cumsum(dim=-1)
        keep = in_top_k & ((top_p >= 1) | (reached - mass < top_p * reached[..., -1:]))
        z = z.where(keep.scatter(-1, order, keep), -math.inf)
    logprobs = z - rules.total(z.exp()).log().float()[..., None]
    return logprobs.where(is_good(rows)[..., None], -math.inf)


def _first_rows(logits: Tensor, table: Table) -> Tensor:
    return logits[table.ints(Column.FIRST_ROW)].float()[:, None]


def _choose(
    rows: Tensor, logprobs: Tensor, table: Table, key: Tensor, purpose: Tensor, drafts: Tensor
) -> Tensor:
    """Takes each row's first token for greedy entries, and a draw for the others.

    An entry's last row is the one that follows all of its `drafts`.
    """
    steps = slice(-rows.shape[1], None)
    noise = philox.gumbels(table, key, purpose, drafts, steps, rows.shape[-1])
    greedy = (table.ints(Column.RULE) == Rule.GREEDY)[:, None, None]
    return rows.where(greedy, logprobs + noise).argmax(dim=-1)


def _draft_probs(table: Table, drafts: Drafts, tokens: Tensor, vocab: int) -> Tensor:
    """Returns `[entries, k, vocab]` `q`: one-hot where not drawn, and zeros for a bad row."""
    ids = torch.arange(vocab, device=tokens.device)
    rows = torch.where(ids == tokens[..., None], 0.0, -math.inf).float()
    for own_rows, logits in zip(rows, drafts.logits, strict=True):
        if logits is not None:
            own_rows[: len(logits)] = logits
    final = rows.softmax(dim=-1).nan_to_num(0)
    filtered = filtered_logprobs(rows, table).exp()
    return final.where(table.has(Flag.FINAL_DRAFTS)[:, None, None], filtered)


class ReferenceKernels:
    """`SamplingKernels` for any device. It sorts, and works out every rule for every entry."""

    name = "reference"

    def draw(self, logits: Tensor, table: Table, key: Tensor, earlier: Tensor) -> DraftSample:
        """See `SamplingKernels.draw`."""
        rows = _first_rows(logits, table)
        logprobs = filtered_logprobs(rows, table)
        coupled = table.ints(Column.RULE) == Rule.COUPLED
        purpose = torch.where(coupled, Purpose.COUPLED, Purpose.DRAFT)
        tokens = _choose(rows, logprobs, table, key, purpose, earlier)
        return DraftSample(tokens.where(is_good(rows), 0)[:, 0], logprobs.amax(dim=-1).exp()[:, 0])

    def verify(self, logits: Tensor, table: Table, key: Tensor, drafts: Drafts) -> Tensor:
        """See `SamplingKernels.verify`."""
        vocab, steps = logits.shape[1], torch.arange(drafts.max_len + 1, device=logits.device)
        rule, num_drafts = table.ints(Column.RULE), table.ints(Column.NUM_DRAFTS)
        has_row = steps < (num_drafts + ~table.has(Flag.NO_BONUS))[:, None]
        rows = _ragged(logits, table.ints(Column.FIRST_ROW), has_row, -math.inf).float()
        is_draft = steps[:-1] < num_drafts[:, None]
        first_draft = table.ints(Column.FIRST_DRAFT)
        tokens = _ragged(drafts.tokens, first_draft, is_draft, PLACEHOLDER_TOKEN_ID)

        good, matches = is_good(rows), rule <= Rule.COUPLED
        logprobs, q = filtered_logprobs(rows, table), _draft_probs(table, drafts, tokens, vocab)
        usable = (tokens >= 0) & (tokens < vocab) & good[:, :-1]
        usable &= matches[:, None] | (q.amax(dim=-1) > 0)
        tokens = tokens.where(usable.cumprod(dim=-1).bool(), PLACEHOLDER_TOKEN_ID)

        purpose = torch.full_like(rule, Purpose.COUPLED)
        choices = _choose(rows, logprobs, table, key, purpose, tokens)
        by_match = rules.matching(tokens, choices)
        by_ratio = _verify_by_ratio(tokens, logprobs.exp(), q, table, key)
        kept, last = (a.where(matches, b) for a, b in zip(by_match, by_ratio, strict=True))

        has_last = rules.row_at(good, kept)
        status = torch.where(rules.row_at(has_row, kept) & ~has_last, Status.NO_TOKEN, Status.OK)
        status = status.where(rows.amax(dim=(1, 2)) < math.inf, Status.NOT_FINITE)
        output = torch.nn.functional.pad(tokens, (0, 1))
        output = output.where(steps < kept[:, None], PLACEHOLDER_TOKEN_ID)
        output.scatter_(1, kept[:, None], last.where(has_last, PLACEHOLDER_TOKEN_ID)[:, None])
        return torch.cat((status[:, None], kept[:, None], output), dim=1).int()

    def probs(self, logits: Tensor, table: Table) -> Tensor:
        """See `SamplingKernels.probs`."""
        return filtered_logprobs(_first_rows(logits, table), table)[:, 0].exp()

    def logprobs(self, logits: Tensor, table: Table, tokens: Tensor, n: int) -> TopLogprobs:
        """See `SamplingKernels.logprobs`."""
        rows = _first_rows(logits, table)
        order = rows[:, 0].argsort(dim=-1, descending=True, stable=True)
        given = tokens.clamp(0, logits.shape[1] - 1)[:, None]
        token_ids = torch.cat((given, order[:, :n]), dim=1)
        logprobs = filtered_logprobs(rows, table)[:, 0].gather(1, token_ids)
        ranks = (order == given).int().argmax(dim=-1) + 1
        valid = (given[:, 0] == tokens) & is_good(rows[:, 0])
        return TopLogprobs(token_ids.int(), logprobs, ranks.where(valid, 0).int())


def _ragged(flat: Tensor, starts: Tensor, present: Tensor, fill: float) -> Tensor:
    """Cuts `flat` into `[entries, steps, ...]` runs, with `fill` where a step is not `present`."""
    padded = torch.cat((flat, flat.new_full((1, *flat.shape[1:]), fill)))
    index = starts[:, None] + torch.arange(present.shape[1], device=flat.device)
    return padded[index.where(present, len(flat))]


def _verify_by_ratio(
    tokens: Tensor, p: Tensor, q: Tensor, table: Table, key: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the drafts kept and the last token, by block verification or else by rejection."""
    rule, uniforms = table.ints(Column.RULE), philox.uniforms(table, key, tokens)
    kept, weights = rules.rejection(tokens, p, q, uniforms)
    block_kept, block_weights = rules.block(tokens, p, q, uniforms)
    is_block = rule == Rule.BLOCK
    weights = block_weights.where(is_block[:, None], weights)
    purpose = torch.full_like(rule, Purpose.REDRAW)
    noise = philox.gumbels(table, key, purpose, tokens, slice(1), p.shape[-1])[:, 0]
    return block_kept.where(is_block, kept), (weights.log() + noise).argmax(dim=-1)
