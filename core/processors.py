"""The forms that `SamplingParams.logits_processor` takes, and how each is called."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from specstep.core.validation import bad_value

if TYPE_CHECKING:
    from torch import Tensor

LogitsProcessor: TypeAlias = Callable[[list[int], "Tensor"], "Tensor | None"]
LogitsProcessors: TypeAlias = LogitsProcessor | Sequence[LogitsProcessor]


def check_processors(name: str, value: Any) -> LogitsProcessors | None:
    """Returns one processor as it is, several as a tuple, and none as `None`."""
    is_list = isinstance(value, list | tuple)
    if not all(map(callable, value if is_list else [value])):
        raise bad_value(name, value, "callable, or a list of callables")
    if is_list and not value:
        return None
    return value if callable(value) else tuple(value)


def each_processor(processors: LogitsProcessors | None) -> Sequence[Any]:
    """Lists the callables in order. transformers' `LogitsProcessorList` is one callable."""
    return [processors] if callable(processors) else processors or ()


def may_have_state(processors: LogitsProcessors | None) -> bool:
    """Says whether any of them lacks the attribute `stateless = True`."""
    return any(getattr(each, "stateless", None) is not True for each in each_processor(processors))


def stateful_ids(processors: LogitsProcessors | None) -> set[int]:
    """Returns the `id` of each that may have state."""
    return {id(each) for each in each_processor(processors) if may_have_state(each)}


def is_from_transformers(processor: Any) -> bool:
    """Says whether it takes `[1, tokens]` ids and `[1, vocab]` logits, as transformers' do."""
    return any(base.__module__.startswith("transformers.") for base in type(processor).__mro__)
