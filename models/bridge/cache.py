"""Shows several sequences' own states to a transformers model as one padded batch."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from specstep.models.bridge.state import Memory, MemoryKey, Row, SequenceState, Snapshots, Tape

_M = TypeVar("_M", bound=Memory)


def key_and_value_bytes(state: SequenceState) -> int:
    """Returns what a token adds to a state. A convolution keeps only its last few inputs."""
    tapes = (tape for key, tape in state.memories.items() if key[0] in ("keys", "values"))
    return sum(cast(Tape, tape).token_bytes for tape in tapes)


class BatchCache(DynamicCache):
    """The cache that a model is given. It holds nothing, and passes all on to the rows' states.

    Pasts are padded on the left and new tokens on the right, so that distances are true and no
    real token comes after a padding token. Padding never reaches a state.

    Args:
        config: The model's.
        scans_from_zero: The model's scan over several tokens ignores the state before them, so
            it must be asked for the state after every token, which makes it step through them.
        has_windows: The model applies the windows that its config names. If not, all keys stay.

    Attributes:
        rows: The sequences of the pass that is running.
        past: The length of the longest before the pass.
        width: The most new tokens that any has.
        has_attention: Whether any layer keeps keys and values.
    """

    def __init__(self, config: Any, *, scans_from_zero: bool, has_windows: bool) -> None:
        super().__init__(config=config)
        self.rows: Sequence[Row] = ()
        self.past = self.width = 0
        self.has_attention = any(isinstance(layer, CacheLayerMixin) for layer in self.layers)
        self._scans_from_zero = scans_from_zero
        self._reaches = {
            index: layer.sliding_window - 1
            for index, layer in enumerate(self.layers)
            if has_windows and hasattr(layer, "sliding_window")
        }

    def show(self, rows: Sequence[Row]) -> None:
        """Sets the sequences of the next pass."""
        self.rows = rows
        self.past = max((row.state.length for row in rows), default=0)
        self.width = max((len(row.tokens) for row in rows), default=0)

    def memories(self, key: MemoryKey, make: Callable[[], _M]) -> list[_M]:
        """Returns each row's memory of one kind and layer."""
        for row in self.rows:
            if key not in row.state.memories:
                row.state.memories[key] = make()
        return [cast(_M, row.state.memories[key]) for row in self.rows]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Returns the padded length of the past."""
        return self.past

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        """Says whether any row has a past."""
        return self.past > 0

    def is_recording_past(self, layer_idx: int) -> bool:
        """Says yes, which keeps a model from changing its state in place."""
        return True

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Returns the number of keys that `update` will give, and the position of the first."""
        visible = min(self.past, self._reaches.get(layer_idx, self.past))
        return visible + query_length, self.past - visible

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Adds `[batch, heads, tokens, features]` keys and values, and returns all in reach."""
        visible, _ = self.get_mask_sizes(0, layer_idx)
        reach = self._reaches.get(layer_idx)
        return (
            self._extend(("keys", layer_idx), key_states, reach, visible),
            self._extend(("values", layer_idx), value_states, reach, visible),
        )

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Returns nothing: a recording cache gives the past through `update_conv_state`."""

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        """Adds `[batch, channels, tokens]` inputs, and returns them after the last ones."""
        key, reach = ("convolution", layer_idx, state_idx), kwargs["conv_kernel_size"]
        return self._extend(key, conv_states.mT, reach, min(self.past, reach)).mT

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Returns a `[batch, ...]` copy of the states, with zeros for a row without a past."""
        if not self.past:
            return None
        snapshots = self.memories(("recurrent", layer_idx, state_idx), Snapshots)
        states = [
            own.after.get(row.state.length) for row, own in zip(self.rows, snapshots, strict=True)
        ]
        like = next(state for state in states if state is not None)
        return torch.stack([torch.zeros_like(like) if s is None else s for s in states])

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """Counts the last tokens that the model must step through, giving a state for each."""
        first = min(row.may_keep.start for row in self.rows)
        return (
            self.width
            if first == 1 or (self._scans_from_zero and self.past)
            else self.width - first
        )

    def update_recurrent_state(
        self,
        recurrent_states: Tensor | list[Tensor],
        layer_idx: int,
        state_idx: int = 0,
        **kwargs: Any,
    ) -> Tensor:
        """Keeps what each row may need of the `[batch, ...]` states after the last tokens."""
        states = [recurrent_states] if isinstance(recurrent_states, Tensor) else recurrent_states
        snapshots = self.memories(("recurrent", layer_idx, state_idx), Snapshots)
        for index, (row, own) in enumerate(zip(self.rows, snapshots, strict=True)):
            for count in row.may_keep:
                own.after[row.state.length + count] = states[count - self.width - 1][index].clone()
        return states[-1]

    def _extend(self, key: MemoryKey, new: Tensor, reach: int | None, visible: int) -> Tensor:
        """Records `[batch, ..., width, features]`, and returns it after `visible` past rows."""
        tapes = self.memories(key, lambda: Tape(reach))
        if len(tapes) == 1:
            tapes[0].append(new)
            return tapes[0].last(visible + self.width)
        padded = new.new_zeros((*new.shape[:-2], visible + self.width, new.shape[-1]))
        for index, (row, tape) in enumerate(zip(self.rows, tapes, strict=True)):
            end = visible + len(row.tokens)
            tape.append(new[index : index + 1, ..., : len(row.tokens), :])
            known = tape.last(end)
            padded[index : index + 1, ..., end - known.shape[-2] : end, :] = known
        return padded
