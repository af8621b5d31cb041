"""Changes a model's weights between two steps, on every rank."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specstep.core.errors import RequestError
from specstep.executor.commands import loaded_models, reset_prefix_cache, wake_weights
from specstep.executor.engine import Engine
from specstep.executor.py_executor import PyExecutor
from specstep.executor.weight_check import gather_tensors, match_tensors
from specstep.models.weight_table import Piece, WeightTable, write_all
from specstep.models.weights import digest_tensor
from specstep.ranks.communicator import Communicator

_MESSAGE_BYTES = 16 << 20


def update_weights(engine: Engine, weights: Any, role: str) -> None:
    """Does `LLM.update_weights` for the `"target"` or the `"draft"`.

    The weights are read on the caller's thread, while steps go on, and are all checked first.
    """
    try:
        tables = _tables(engine.executor, role)
        tensors = match_tensors(gather_tensors(weights), tables, role)
    except Exception as error:
        if engine.num_ranks > 1:  # The others may have found no fault, and wait for this one.
            with suppress(RequestError):
                engine.call(_Update(role, {}, f"{type(error).__name__}: {error}"))
        raise
    engine.call(_Update(role, tensors))


@dataclass(frozen=True)
class _Update:
    """The command. A rank that follows is sent it without the tensors, and then those in turn.

    Attributes:
        fault: Why this rank has no tensors.
    """

    role: str
    tensors: Mapping[str, Tensor] | None = None
    fault: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Update, (self.role,)

    def __call__(self, executor: PyExecutor) -> None:
        ranks, pause, models = executor.sampler.ranks, executor.pause, loaded_models(executor)
        names, has_followers = self._agree(ranks)
        tables = _tables(executor, self.role)
        expected = {name: piece for table in tables for name, piece in table.expected.items()}
        places = [place for table in tables for place in table.places]
        if self.role == "target":
            places += [p for model in models for p in model.weight_table.copies]

        def own(name: str) -> Tensor:
            assert self.tensors is not None
            return self.tensors[name].to(expected[name].dtype)

        read = partial(_from_rank_0, ranks, expected, own) if has_followers else own
        reset_prefix_cache(executor)
        wake_weights(executor)
        keys = {(self.role, name) for name in names}
        try:
            with torch.inference_mode():  # The model may have been loaded in it.
                write_all(places, names, read)
                for renew in (each for model in models for each in model.weight_table.derived):
                    renew()
        except BaseException:
            pause.unwritten |= keys
            raise
        pause.unwritten -= keys

    def _agree(self, ranks: Communicator) -> tuple[Sequence[str], bool]:
        """Returns the tensors' names and whether any rank follows, or raises on every rank."""
        names = None if self.tensors is None else sorted(self.tensors)
        reports = ranks.all_gather((self.fault, names))
        for rank, (fault, _) in enumerate(reports):
            if fault:
                raise RequestError(f"rank {rank} could not take its weights: {fault}")
        has_followers = any(each is None for _, each in reports)
        if sum(each is not None for _, each in reports) > 1:
            self._require_same(ranks)
        return reports[0][1] or (), has_followers

    def _require_same(self, ranks: Communicator) -> None:
        mine = {(self.role, n, digest_tensor(each)) for n, each in (self.tensors or {}).items()}
        first, *others = ranks.all_gather(None if self.tensors is None else mine)
        for rank, other in enumerate(others, 1):
            if first is not None and other is not None and other != first:
                role, name, _ = min(first ^ other)
                raise RequestError(f"ranks 0 and {rank} differ in the {role}'s tensor {name}")


def _tables(executor: PyExecutor, role: str) -> list[WeightTable]:
    """Returns the tables of the tensors that are stored in the role's checkpoint."""
    target, *drafts = loaded_models(executor)
    own_layers = [draft for draft in drafts if getattr(draft, "is_stored_in_target", False)]
    if role == "draft" and len(drafts) != 1:
        raise RequestError("draft=True needs a draft model or a head")
    models = [target, *own_layers] if role == "target" else drafts
    stored = target if own_layers else models[0]
    if name := getattr(stored, "stored_format", None):
        raise RequestError(
            f"the {role} was stored quantised ({name}), so its weights cannot be updated; "
            "load the unquantised model, with quantization to round it"
        )
    return [model.weight_table for model in models]


def _from_rank_0(
    ranks: Communicator, expected: Mapping[str, Piece], own: Callable[[str], Tensor], name: str
) -> Tensor:
    piece = expected[name]
    if ranks.rank:
        tensor = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
    else:
        tensor = own(name).cpu().contiguous()
    for run in tensor.view(-1).view(torch.uint8).split(_MESSAGE_BYTES):
        data = ranks.broadcast(None if ranks.rank else run.numpy())
        if ranks.rank:
            run.numpy()[:] = data
    return tensor
