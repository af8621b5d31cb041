"""The flags that several commands share."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from typer import BadParameter, Option

from specstep.apps.files.line_options import params_from_json
from specstep.core.option import Option as Declared
from specstep.core.sampling_params import OPTIONS, SamplingParams, offered_in
from specstep.ranks.launch import ignore_torchrun, refuse_copies

if TYPE_CHECKING:
    from specstep import LLM


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """`LLM`'s arguments."""

    model: Annotated[str | None, Option(help="A hub name, a folder or a GGUF file.")] = None
    tokenizer: Annotated[str | None, Option(help="Another model's, for the target.")] = None
    draft: Annotated[str | None, Option(help="A smaller model, a head, mtp or ngram.")] = None
    draft_layers: Annotated[str | None, Option(help="What a head reads: 2,16,29 or norm.")] = None
    draft_len: Annotated[str, Option(help="Drafts a step: a number, or auto.")] = "auto"
    max_total_draft_tokens: Annotated[int | None, Option(help="The size of a tree of them.")] = None
    verification: Annotated[str, Option(help="auto, rejection, block or coupled.")] = "auto"
    enable_mixed_sampler: Annotated[bool, Option(help="Draw drafts, not their argmax.")] = True
    quantization: Annotated[str, Option(help="The target's weights: none, int8 or int4.")] = "none"
    draft_quantization: Annotated[str, Option(help="The same for the draft, or auto.")] = "auto"
    dtype: Annotated[str, Option(help="auto, bfloat16, float16 or float32.")] = "auto"
    adapter: Annotated[str | None, Option(help="A LoRA to merge into the target.")] = None
    tensor_parallel_size: Annotated[int | None, Option(help="The number of ranks.")] = None
    strict_ranks: Annotated[bool, Option(help="Fail if the ranks disagree.")] = False
    random_seed: Annotated[int | None, Option(help="Seeds requests that have no seed.")] = None
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto"
    max_seq_len: Annotated[int | None, Option(help="The context limit.")] = None
    max_batch_size: Annotated[int, Option(help="The most requests that run at once.")] = 64
    max_num_tokens: Annotated[int, Option(help="The most prompt tokens in a step.")] = 512
    kv_cache_tokens: Annotated[int | None, Option(help="The size of the KV cache.")] = None
    enable_prefix_caching: Annotated[bool, Option(help="Reuse cached starts of prompts.")] = True
    backend: Annotated[str, Option(help="auto, native or transformers.")] = "auto"
    revision: Annotated[str | None, Option(help="The target's revision on the hub.")] = None
    draft_revision: Annotated[str | None, Option(help="The draft's revision.")] = None
    trust_remote_code: Annotated[bool, Option(help="Run code that a model brings.")] = False

    def arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments for `LLM`."""
        if self.model is None:
            raise BadParameter("it is required", param_hint="--model")
        arguments = dataclasses.asdict(self)
        if self.draft_len.isdecimal():
            arguments["draft_len"] = int(self.draft_len)
        if self.draft_layers is not None:
            words = map(str.strip, self.draft_layers.split(","))
            arguments["draft_layers"] = tuple(
                int(word) if word.isdecimal() else word for word in words
            )
        for name in ("quantization", "draft_quantization"):
            if arguments[name].lower() == "none":
                arguments[name] = None
        return arguments

    def load(self, **others: Any) -> "LLM":
        """Loads the models, and shows the progress. It passes any other arguments to `LLM`."""
        from specstep.apps.cli.progress import progress_bars
        from specstep.apps.terminal import telling

        arguments = self.arguments()
        with telling("specstep.heads"), progress_bars("Loading") as update:
            update("target", 0, 0)
            from specstep import LLM

            return LLM(**arguments, **others, progress=update)


@dataclass(frozen=True, kw_only=True)
class ProtocolFlags:
    """How the server's bodies are answered, over HTTP or from a batch file."""

    generation_config: Annotated[
        str, Option(help="A body's sampling defaults: auto for the model's own, or openai.")
    ] = "auto"
    tool_call_parser: Annotated[
        str, Option(help="The format of calls: auto, hermes, llama3_json, mistral or smollm2.")
    ] = "auto"
    reasoning_parser: Annotated[
        str, Option(help="The markers of reasoning: auto, none, think or mistral.")
    ] = "auto"

    def __post_init__(self) -> None:
        if self.generation_config not in ("auto", "openai"):
            raise BadParameter("it must be auto or openai", param_hint="--generation-config")

    @property
    def parsers(self) -> dict[str, str]:
        """Those that are `LLM`'s arguments."""
        return {name: value for name, value in vars(self).items() if name.endswith("_parser")}

    def refuse(self) -> None:
        """Raises for any that is set, in a run that has no use for it."""
        for name in (name for name, value in vars(self).items() if value != "auto"):
            hint = "--" + name.replace("_", "-")
            raise BadParameter("it applies only to an OpenAI batch file", param_hint=hint)


def _flag(name: str, option: Declared) -> tuple[str, Any, Any]:
    """Makes a field of a sampling option. A value with a structure is given as JSON."""
    kind: Any = option.kind if option.kind in (bool, int, float) else str
    words = option.help
    if get_origin(option.kind) is Sequence:
        kind, words = GenericAlias(list, get_args(option.kind)), f"{words} It may be repeated."
    spellings = ["--" + name.replace("_", "-"), *["-" + name] * (len(name) == 1)]
    if option.default is True:
        spellings[0] += "/--no" + spellings[0][1:]
    return name, Annotated[kind | None, Option(*spellings, help=words)], option.default


SamplingFlags: Any = dataclasses.make_dataclass(
    "SamplingFlags", starmap(_flag, offered_in("flags").items()), frozen=True, kw_only=True
)


def read_sampling_flags(flags: SamplingFlags) -> SamplingParams:
    """Returns the checked options."""
    return params_from_json(SamplingParams(), sampling_fields(flags))


def sampling_fields(flags: SamplingFlags) -> dict[str, Any]:
    """Returns the options that differ from their defaults, as a line of JSON would have them."""
    given = ((name, value) for name, value in vars(flags).items() if name in OPTIONS)
    fields = {name: v for name, v in given if v not in (None, [], OPTIONS[name].default)}
    for name, value in fields.items():
        kind = OPTIONS[name].kind
        if get_origin(kind) is Mapping or dataclasses.is_dataclass(kind):
            try:
                fields[name] = json.loads(value)
            except ValueError as error:
                hint = "--" + name.replace("_", "-")
                raise BadParameter(f"it is not JSON: {error}", param_hint=hint) from None
    return fields


def expand_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Shows typer a command's dataclass parameters as their fields, and gathers them again."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and dataclasses.is_dataclass(group):
            groups[name] = group
            parameters.extend(inspect.signature(group).parameters.values())
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def run(**values: Any) -> Any:
        refuse_copies(values.get("tensor_parallel_size"))  # Before any file or port is opened.
        if values.get("tensor_parallel_size") == 1:  # Each copy has its own files and output.
            ignore_torchrun()
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        return command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
