"""The flags that several commands share."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from specstep.ranks.launch import refuse_copies

if TYPE_CHECKING:
    from specstep import LLM, SamplingParams


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """`LLM`'s arguments."""

    model: Annotated[str | None, Option(help="The target: a hub name or a folder.")] = None
    tokenizer: Annotated[str | None, Option(help="Another model's, for the target.")] = None
    draft: Annotated[str | None, Option(help="A smaller model, or ngram.")] = None
    draft_len: Annotated[str, Option(help="Drafts a step: a number, or auto.")] = "auto"
    verification: Annotated[str, Option(help="auto, rejection, block or coupled.")] = "auto"
    enable_mixed_sampler: Annotated[bool, Option(help="Draw drafts, not their argmax.")] = True
    quantization: Annotated[str, Option(help="The target's weights: none or int8.")] = "none"
    draft_quantization: Annotated[str, Option(help="The draft's: auto, none or int8.")] = "auto"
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
        for name in ("quantization", "draft_quantization"):
            if arguments[name].lower() == "none":
                arguments[name] = None
        return arguments

    def load(self) -> "LLM":
        """Loads the models, and shows the progress."""
        from specstep.apps.cli.progress import progress_bars

        arguments = self.arguments()
        with progress_bars("Loading") as update:
            update("target", 0, 0)
            from specstep import LLM

            return LLM(**arguments, progress=update)


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    """`SamplingParams`' fields."""

    max_tokens: Annotated[int | None, Option(help="The most tokens to generate.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy, the default.")] = None
    top_k: Annotated[int | None, Option(help="Keep this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Keep the likeliest, to this mass.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the top.")] = None
    seed: Annotated[int | None, Option(help="Gives the same text every time.")] = None
    n: Annotated[int | None, Option("--n", "-n", help="Samples for each prompt.")] = None
    stop: Annotated[list[str] | None, Option(help="A string that ends the output; repeats.")] = None
    stop_token_ids: Annotated[list[int] | None, Option(help="A token that does; repeats.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on after EOS.")] = False
    min_tokens: Annotated[int | None, Option(help="Do not stop before this many.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1 lowers repeats.")] = None
    presence_penalty: Annotated[float | None, Option(help="For a token already output.")] = None
    frequency_penalty: Annotated[float | None, Option(help="For each time it was.")] = None
    logit_bias: Annotated[str | None, Option(help='JSON, such as {"13": -5}.')] = None
    allowed_token_ids: Annotated[list[int] | None, Option(help="Allow only these; repeats.")] = None
    bad_words: Annotated[list[str] | None, Option(help="Never output this; repeats.")] = None
    logprobs: Annotated[int | None, Option(help="Top logprobs for each token, in JSON.")] = None
    prompt_logprobs: Annotated[int | None, Option(help="The same for the prompt.")] = None
    logprobs_mode: Annotated[str, Option(help="raw or processed.")] = "raw"
    prediction: Annotated[str | None, Option(help="Text that the output will resemble.")] = None
    guided_decoding: Annotated[str | None, Option(help='JSON, such as {"regex": "a+"}.')] = None

    def params(self) -> "SamplingParams":
        """Returns the checked options."""
        from specstep import SamplingParams
        from specstep.apps.files.line_options import params_from_json

        fields = {name: value for name, value in vars(self).items() if value not in (None, [])}
        for name in fields.keys() & {"logit_bias", "guided_decoding"}:
            try:
                fields[name] = json.loads(fields[name])
            except ValueError as error:
                hint = "--" + name.replace("_", "-")
                raise BadParameter(f"it is not JSON: {error}", param_hint=hint) from None
        return params_from_json(SamplingParams(), fields)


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
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        return command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
