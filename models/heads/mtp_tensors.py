"""Finds a model's MTP modules among its tensors, by each family's names."""

import re
from collections.abc import Collection
from typing import NamedTuple

from specstep.models import refusals
from specstep.models.checkpoint import Checkpoint
from specstep.ops.formats import Matrix

MIMO = "mimo"


class _Layout(NamedTuple):
    """Where a family stores its modules.

    Attributes:
        blocks: What comes before a module's number.
        counts_on: Whether those numbers follow the model's own layers.
        extras: The prefix of the parts around the block, or `None` if they are stored within it.
        names: The embedding's norm, the state's norm, the projection and the last norm.
    """

    blocks: str
    counts_on: bool
    extras: str | None
    names: tuple[str, ...]


_PARTS = ("token_norm", "state_norm", "project", "decoder.norm")
_DEEPSEEK = _Layout("model.layers.", True, None, ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
_QWEN = _Layout(
    "mtp.layers.", False, "mtp.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
)
_MIMO_NAMES = ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")
_LAYOUTS = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    MIMO: _Layout("model.mtp_layers.", False, None, _MIMO_NAMES),
    "qwen3_next": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
}


class MtpTensors:
    """The names of a checkpoint's MTP tensors. Making it reads none of them.

    Attributes:
        family: The model type.
        num_modules: How many are stored.
        copies: What the first one's own embedding and output layer would be called.

    Raises:
        ModelLoadError: There are no such tensors, or the family's are not supported.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, self._checkpoint = checkpoint.config, checkpoint
        names = [name for name in checkpoint.weights if refusals.is_mtp_tensor(name, config)]
        if not names:
            raise checkpoint.files.error('draft="mtp" needs MTP layers, and its weights hold none')
        self.family = str(config.get("model_type")).removesuffix("_text")
        if self.family not in _LAYOUTS:
            raise checkpoint.files.error(
                f'draft="mtp" does not support the MTP layers of {config.get("model_type")!r}, '
                f"only those of {', '.join(_LAYOUTS)}"
            )
        layout = _LAYOUTS[self.family]
        first = config.get("num_hidden_layers") if layout.counts_on else 0
        block = f"{layout.blocks}{first}."
        extras, numbered = layout.extras or block, re.compile(re.escape(layout.blocks) + r"\d+\.")
        module_of = {name: m[0] if (m := numbered.match(name)) else block for name in names}
        self.num_modules = len(set(module_of.values()))
        self.copies = (f"{extras}embed_tokens.weight", f"{extras}shared_head.head.weight")
        self._names = [name for name in names if module_of[name] == block]
        self._prefixes = {"decoder.layers.0.": block} | {
            f"{part}.": f"{extras}{name}." for part, name in zip(_PARTS, layout.names, strict=True)
        }

    def open_first(self) -> dict[str, Matrix]:
        """Returns the first module's tensors by their stored names."""
        return {name: self._checkpoint.weights[name] for name in self._names}

    def stored_name(self, name: str) -> str:
        """Translates the name of a tensor of `MtpModule`."""
        own = next(filter(name.startswith, self._prefixes))
        return self._prefixes[own] + name.removeprefix(own)

    def check_all_used(self, unused: Collection[str]) -> None:
        """Raises `ModelLoadError` if any of these tensors is a weight."""
        if weights := sorted(name for name in unused if not name.endswith(".inv_freq")):
            raise self._checkpoint.files.error(
                f"its MTP layer holds the tensor {weights[0]}, which would be left unused"
            )
