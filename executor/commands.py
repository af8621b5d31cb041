"""Commands for `Engine.call` that empty the caches, and give memory back."""

from typing import Any

import torch

from specstep.drafter.translated_engine import TranslatedEngine
from specstep.executor.py_executor import PyExecutor
from specstep.models.native_engine import NativeEngine
from specstep.models.offload import Offload


def loaded_models(executor: PyExecutor) -> list[Any]:
    """Lists the engines that specstep has loaded, the target first. A user's own are left out."""
    engines = (e.engine if isinstance(e, TranslatedEngine) else e for e in executor.engines)
    return [engine for engine in engines if hasattr(engine, "weight_table")]


def reset_prefix_cache(executor: PyExecutor) -> None:
    """Forgets all that is cached. Running requests keep their tokens, and are computed again."""
    executor.preempt_all()
    for model in loaded_models(executor):
        if isinstance(model, NativeEngine):
            model.forget_prefixes()


def sleep(executor: PyExecutor) -> None:
    """Frees the caches and moves a GPU's weights to the host. No step runs until `wake_up`."""
    reset_prefix_cache(executor)
    models, pause = loaded_models(executor), executor.pause
    offload = pause.offload = pause.offload or Offload(models[0].device)
    _note_move(executor, offload)
    for model in models:
        offload.drop_caches(model.cache_tensors)
    for model in models:
        offload.move_weights(model.weight_table.memory())
    if models[0].device.type == "cuda":
        torch.cuda.empty_cache()


def wake_weights(executor: PyExecutor) -> None:
    """Brings the weights back, if they are away, and leaves the models asleep."""
    if offload := executor.pause.offload:
        _note_move(executor, offload)
        offload.restore_weights()


def wake_up(executor: PyExecutor) -> None:
    """Undoes `sleep`."""
    wake_weights(executor)
    if offload := executor.pause.offload:
        offload.restore_caches()
        executor.pause.offload = None


def _note_move(executor: PyExecutor, offload: Offload) -> None:
    for model in loaded_models(executor):
        if offload.moves and isinstance(model, NativeEngine):
            model.note_new_layout()
    if offload.moves and executor.graphs:
        executor.graphs.note_new_layout()
