"""Builds a transformers model around weights that it cannot read itself, and changes its tensors.

transformers is handed a placeholder of no size for each quantised matrix. The parameter that
results carries the matrix as its attribute `stored`, until it is packed.
"""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from specstep.models.changes import Changes
from specstep.models.checkpoint import Checkpoint
from specstep.ops.formats import Matrix, Stored


def value_of(parameter: Tensor) -> Matrix:
    """Returns the matrix that a parameter stands for, or else its own data."""
    return getattr(parameter, "stored", parameter.detach())


def build_around(
    checkpoint: Checkpoint, weights: Mapping[str, Matrix], **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Returns what `from_pretrained` does, given its `options`: a model and a report."""
    with torch.device("meta"):
        trust = checkpoint.trust_remote_code
        empty = AutoModelForCausalLM.from_config(_config(checkpoint), trust_remote_code=trust)
    dtype = options["dtype"]
    quantised = {name: matrix for name, matrix in weights.items() if isinstance(matrix, Stored)}
    # What transformers joins, splits or stacks as it loads must be real numbers.
    kept = {name for name in quantised if ".experts." not in name}
    while True:
        state = {
            name: _placeholder(matrix, dtype) if name in kept else matrix.dequantize().to(dtype)
            for name, matrix in quantised.items()
        }
        waiting = {_identity(state[name]): name for name in kept}
        model, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict={**weights, **state}, **options
        )
        found = {waiting[key]: p for p in model.parameters() if (key := _identity(p)) in waiting}
        if found.keys() == kept:
            break
        kept = set(found)
    for name, parameter in found.items():
        parameter.stored = quantised[name]
    if widened := sorted(quantised.keys() - kept - set(report["unexpected_keys"])):
        logging.getLogger("specstep").warning(
            "transformers rearranges %s and %d more tensors of %r, so they are held unquantised, "
            "in several times the memory",
            widened[0],
            len(widened) - 1,
            checkpoint.name,
        )
    return model, report


def apply_changes(model: nn.Module, changes: Changes) -> None:
    """Gives a model new parameters where they change. The old ones, perhaps a user's, do not."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if changes.adapter:
        changes.adapter.check_targets(parameters)
    # Tied parameters stay one, unless the adapter changes either.
    converted: dict[int, Tensor] = {}
    for name, old in parameters.items():
        path, _, own = name.rpartition(".")
        module = model.get_submodule(path)
        new = None if changes.adapts(name) else converted.get(id(old))
        if new is None:
            new = _parameter(changes.apply(name, value_of(old), transposed=type(module) is Conv1D))
        if not changes.adapts(name):
            converted[id(old)] = new
        setattr(module, own, new)


def _config(checkpoint: Checkpoint) -> Any:
    """Builds the config from our reading of it, which says nothing of quantisation."""
    values, files = copy.deepcopy(checkpoint.config), checkpoint.files
    if not (checkpoint.trust_remote_code and "auto_map" in values):
        return CONFIG_MAPPING[values["model_type"]].from_dict(values)
    place = checkpoint.name if files.commit else files.folder
    own = AutoConfig.from_pretrained(place, revision=files.commit, trust_remote_code=True)
    return type(own).from_dict(values, name_or_path=str(place))


def _placeholder(matrix: Stored, dtype: torch.dtype) -> Tensor:
    return torch.zeros(len(matrix), 1, dtype=dtype).expand(matrix.shape)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _parameter(value: Matrix) -> Tensor:
    if isinstance(value, Tensor):
        return nn.Parameter(value, requires_grad=False)
    parameter: Any = nn.Parameter(_placeholder(value, value.dtype), requires_grad=False)
    parameter.stored = value
    return parameter
