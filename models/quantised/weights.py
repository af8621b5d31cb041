"""A quantised checkpoint's tensors, with each layer's several as one `weight`."""

import re
from dataclasses import replace

import torch

from specstep.models.files import ModelFiles
from specstep.models.quantised.layouts import read_layer
from specstep.models.quantised.scheme import Scheme
from specstep.models.weights import LazyWeights, SafetensorsWeights
from specstep.ops.formats import Matrix

_PACKED = ("qweight", "qzeros", "scales", "g_idx")
_SCALED = (
    *("weight", "weight_packed", "weight_shape", "weight_g_idx"),
    *("weight_scale", "weight_scale_inv", "weight_zero_point"),
)
# These say how to round activations and the cache, which are kept more precise here.
_ACTIVATION_RANGES = re.compile(
    r"\.(input|output|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point)$"
)


class QuantisedWeights(LazyWeights):
    """The tensors by transformers' names. A layer that was left unquantised is a plain tensor.

    Args:
        stored: The tensors that the files hold.
        scheme: How they were quantised.
        dtype: The model's own float type.
        files: For errors.
    """

    def __init__(
        self, stored: SafetensorsWeights, scheme: Scheme, dtype: torch.dtype, files: ModelFiles
    ) -> None:
        self._stored, self._scheme, self._dtype, self._files = stored, scheme, dtype, files
        is_scaled = scheme.layout == "scaled"
        endings = _SCALED if is_scaled else _PACKED
        marks = ("weight_scale", "weight_scale_inv") if is_scaled else ("qweight",)
        layers = [name.rpartition(".")[0] for name in stored if name.rpartition(".")[2] in marks]
        self._layers = {
            f"{layer}.weight": [f"{layer}.{end}" for end in endings if f"{layer}.{end}" in stored]
            for layer in layers
        }
        taken = {name for parts in self._layers.values() for name in parts}
        plain = [n for n in stored if n not in taken and not _ACTIVATION_RANGES.search(n)]
        stored.check_unquantised(plain)
        super().__init__(dict.fromkeys([*plain, *self._layers]))

    def __getitem__(self, name: str) -> Matrix:
        if name not in self._layers:
            return self._stored[name]
        layer = {part.rpartition(".")[2]: self._stored[part] for part in self._layers[name]}
        try:
            return replace(read_layer(layer, self._scheme), dtype=self._dtype)
        except ValueError as error:
            which = f"{name.removesuffix('.weight')} is not a sound {self._scheme.name} layer"
            raise self._files.error(f"{which}: {error}") from error
