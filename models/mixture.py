"""A mixture of experts: its settings in a config, and its tensors in each layout of checkpoint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from torch import Tensor

from specstep.core.errors import RequestError
from specstep.core.validation import bad_value, check_choice, check_int
from specstep.models.weights import WeightSource
from specstep.ops.formats import Matrix

Named: TypeAlias = tuple[str, Matrix]

_MAX_EXPERTS = 4096
# An expert's gate, up and down projections, and what Mixtral's files call them and their block.
_PARTS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PARTS, _MIXTRAL_BLOCK = ("w1", "w3", "w2"), "block_sparse_moe"
_STACKED = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """The experts that stand in for the MLP of some layers.

    Attributes:
        count: The experts in such a layer.
        size, hidden: The inner and the outer width of each.
        top_k, normalizes: See `Experts`.
        layers: The numbers of the layers that have them.
    """

    count: int
    size: int
    hidden: int
    top_k: int
    normalizes: bool
    layers: frozenset[int]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], hidden: int, num_layers: int) -> Self | None:
        """Reads a config that has its family's defaults, or returns `None` for a dense model."""
        if config["model_type"] not in ("mixtral", "qwen3_moe"):
            return None
        is_qwen = config["model_type"] == "qwen3_moe"
        # transformers takes either name. That of the other family's configs counts for more.
        names = ("num_local_experts", "num_experts")
        key = next(name for name in (names if is_qwen else names[::-1]) if name in config)
        count = check_int(key, config[key], 0 if is_qwen else 1, _MAX_EXPERTS)
        step = check_int("decoder_sparse_step", config["decoder_sparse_step"], 1)
        dense = config.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise bad_value("mlp_only_layers", dense, "a list of layers' numbers")
        layers = frozenset(n for n in range(step - 1, num_layers, step) if n not in dense)
        if not (count and layers):
            return None
        check_choice("norm_topk_prob", config["norm_topk_prob"], (True, False))
        size = "moe_intermediate_size" if is_qwen else "intermediate_size"
        return cls(
            count=count,
            size=check_int(size, config.get(size), 1),
            hidden=hidden,
            top_k=check_int("num_experts_per_tok", config["num_experts_per_tok"], 1, count),
            normalizes=bool(config["norm_topk_prob"]),
            layers=layers,
        )

    @property
    def stacks(self) -> dict[str, tuple[int, int, int]]:
        """The shapes of the two tensors in which a transformers model holds a layer's experts."""
        return {
            "gate_up_proj": (self.count, 2 * self.size, self.hidden),
            "down_proj": (self.count, self.hidden, self.size),
        }

    def respell(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gives new weights, in any layout, the names that `StoredExperts` gives the old ones.

        Raises:
            RequestError: A stack has the wrong shape, or two layouts hold the same matrix.
        """
        respelled: dict[str, Tensor] = {}
        given_as: dict[str, str] = {}
        for name, tensor in tensors.items():
            for own, matrix in self._matrices_in(name, tensor):
                if given_as.setdefault(own, name) != name:
                    raise RequestError(f"{given_as[own]!r} and {name!r} hold the same weights")
                respelled[own] = matrix
        return respelled

    def _matrices_in(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        own = name.replace(f".{_MIXTRAL_BLOCK}.", ".mlp.")
        if not (stack := _STACKED.fullmatch(own)):
            for theirs, ours in zip(_MIXTRAL_PARTS, _PARTS, strict=True):
                own = own.replace(f".{theirs}.", f".{ours}.")
            yield own, tensor
            return
        shape, parts = self.stacks[stack[2]], _PARTS[2:] if stack[2] == "down_proj" else _PARTS[:2]
        if tensor.shape != shape:
            raise RequestError(
                f"{name!r} must have the shape {list(shape)}, not {list(tensor.shape)}"
            )
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{stack[1]}.{index}.{part}.weight", matrix


class StoredExperts:
    """One layer's block in a checkpoint: with a tensor for each matrix, or stacked in two.

    Whatever the layout, each matrix comes with the name that Qwen3-MoE's files have for it.

    Args:
        source: The checkpoint.
        prefix: The layer's name.
        mixture: The block's shape.
    """

    def __init__(self, source: WeightSource, prefix: str, mixture: Mixture) -> None:
        self._source, self._mixture = source, mixture
        self._own = f"{prefix}.mlp"
        self._block, self._parts = self._own, _PARTS
        if source.has(f"{prefix}.{_MIXTRAL_BLOCK}.gate.weight"):
            self._block, self._parts = f"{prefix}.{_MIXTRAL_BLOCK}", _MIXTRAL_PARTS

    def router(self) -> Named:
        """Reads the `[experts, hidden]` matrix that scores them."""
        shape = self._mixture.count, self._mixture.hidden
        scores = self._source.read_matrix(f"{self._block}.gate.weight", shape)
        return f"{self._own}.gate.weight", scores

    def __iter__(self) -> Iterator[list[Named]]:
        """Reads each expert's gate, up and down projections."""
        for index, matrices in enumerate(self._experts()):
            names = (f"{self._own}.experts.{index}.{part}.weight" for part in _PARTS)
            yield list(zip(names, matrices, strict=True))

    def _experts(self) -> Iterator[list[Matrix]]:
        source, mixture, experts = self._source, self._mixture, f"{self._block}.experts"
        if source.has(f"{experts}.gate_up_proj"):
            stacks = (source.read(f"{experts}.{end}", size) for end, size in mixture.stacks.items())
            for gate_up, down in zip(*stacks, strict=True):
                yield [*gate_up.chunk(2), down]
            return
        widening = mixture.size, mixture.hidden
        for index in range(mixture.count):
            names = (f"{experts}.{index}.{part}.weight" for part in self._parts)
            yield list(map(source.read_matrix, names, (widening, widening, widening[::-1])))
