"""Records the hidden states between a transformers model's layers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from specstep.core.errors import SpecstepError
from specstep.core.feed import FINAL_NORM, name_layers
from specstep.core.validation import bad_value


class Taps:
    """Finds a model's stack of layers, and listens to it for one call at a time.

    `output_hidden_states` would not do: it gives the last state only after the norm, and keeps
    every layer's.

    Attributes:
        hidden_size: The width of a state.
        num_layers: The depth of the stack.

    Raises:
        SpecstepError: The model has no list of as many layers as its config names.
    """

    def __init__(self, model: Any) -> None:
        config, self._name = model.config.get_text_config(decoder=True), type(model).__name__
        self.hidden_size: int = getattr(config, "hidden_size", 0)
        self.num_layers: int = getattr(config, "num_hidden_layers", 0)
        stacks = (
            (owner, child)
            for root in (model.get_decoder(), model)
            for owner in root.modules()
            for child in owner.children()
            if isinstance(child, nn.ModuleList) and len(child) == self.num_layers > 0
        )
        if (found := next(stacks, None)) is None:
            raise self._refusal("its list of layers cannot be found")
        self._decoder, self._layers = found

    @contextmanager
    def recording(
        self, layers: Sequence[int], shape: tuple[int, int]
    ) -> Iterator[dict[int, Tensor]]:
        """Gives a dict that one call of the model fills.

        Args:
            layers: As in `Feed.hidden_layers`.
            shape: That of the call's ids. Each state is `[*shape, hidden]` float32.
        """
        if bad := [layer for layer in layers if not FINAL_NORM <= layer <= self.num_layers]:
            raise bad_value("each of hidden_layers", bad[0], f"from 0 to {self.num_layers}")
        states: dict[int, Tensor] = {}

        def keep(layer: int, state: Any) -> None:
            fits = isinstance(state, Tensor) and state.shape == (*shape, self.hidden_size)
            if layer in states or not fits:
                raise self._unreadable(layer)
            states[layer] = state.float().clone()  # A layer may add to its input in place.

        def before(layer: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            keep(layer, args[0] if args else kwargs.get("hidden_states"))

        def after(layer: int, _: nn.Module, args: Any, output: Any) -> None:
            keep(layer, output if isinstance(output, Tensor) else output[0])

        with ExitStack() as hooks:
            for layer in set(layers):
                if layer in (FINAL_NORM, self.num_layers):
                    module = self._decoder if layer == FINAL_NORM else self._layers[-1]
                    hook = module.register_forward_hook(partial(after, layer))
                else:
                    hook = self._layers[layer].register_forward_pre_hook(
                        partial(before, layer), with_kwargs=True
                    )
                hooks.callback(hook.remove)
            yield states
        if silent := [layer for layer in layers if layer not in states]:
            raise self._unreadable(silent[0])

    def _unreadable(self, layer: int) -> SpecstepError:
        return self._refusal(
            f"at layer {name_layers([layer])} it does not have one vector of {self.hidden_size} "
            "for each token"
        )

    def _refusal(self, reason: str) -> SpecstepError:
        return SpecstepError(f"the hidden states of {self._name} cannot be read: {reason}")
