"""The main way in: a model, perhaps a draft, and calls that generate."""

import inspect
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import fields
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self, TypeAlias

import torch

from specstep.chat import ChatJobs, ChatOptions, ChatTemplate, Parsers
from specstep.chat.options import Tool, ToolChoice
from specstep.core.errors import RequestError, SpecstepError
from specstep.core.outputs import RequestOutput, add_part
from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import bad_value, check_choice
from specstep.drafter import Drafter
from specstep.executor import commands
from specstep.executor.admission import Prompt, without_shared_state
from specstep.executor.engine import Engine
from specstep.executor.job import Job
from specstep.executor.weight_update import update_weights
from specstep.model_defaults import default_sampling_params
from specstep.runtime_config import (
    GENERATE_ARGUMENTS,
    LLM_ARGUMENTS,
    CudaGraphConfig,
    apply_runtime_configs,
)
from specstep.settings import Settings
from specstep.speculative_config import apply_speculative_config
from specstep.startup import start

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

_GRAPHS_ON = CudaGraphConfig()
_GENERATE_NAMES = ("prompts", "params", "cache_salt", "sampling_params")


class LLM:
    """A target model and an optional draft. Calls from any threads share its batches.

    Args:
        model: A hub name, a folder, a GGUF file, `"repository:Q4_K_M"` for one on the hub, or a
            transformers model, which is left as it is.
        tokenizer: Replaces the target's own: a tokenizer, or the name or folder of a model.
        draft: A smaller model with any tokenizer, a draft head, `"mtp"` for the target's own
            prediction layer, `"ngram"`, or a `Drafter`.
        draft_layers: The states that a head reads, where its config is wrong or silent. Each is
            the number of the target's layers before it, or `"norm"` for the last after the norm.
        draft_len: A number fixes the drafts a step. `"auto"` chooses them for speed, and also
            copies from the prompt and the output where they repeat.
        max_total_draft_tokens: Up to 64. With a fixed `draft_len`, a larger number makes a tree of
            that depth and that many drafts. Under `"auto"` it is a cap.
        verification: `"auto"` is `"coupled"` for seeded requests and `"block"` for the rest.
        enable_mixed_sampler: Off, drafts are the draft's likeliest tokens and no logits are kept.
        quantization: `"int8"` or `"int4"` rounds the target. Otherwise its weights stay as stored.
        draft_quantization: `"auto"` makes the draft as cheap as pays on the device; `None` leaves
            it as stored.
        dtype: `"bfloat16"`, `"float16"` or `"float32"` converts the target's weights.
        adapter: The folder or hub name of a LoRA adapter, which is merged into the target.
        tensor_parallel_size: The number of ranks that the target is split over. Under `mpirun`
            or `torchrun` it is all of them unless it is 1; otherwise it starts the other ranks.
        communicator: A `torch.distributed` group or an mpi4py communicator to split the target
            over instead. All its ranks make the same calls, and it is left as it is.
        strict_ranks: Ranks that disagree raise `RankError`, instead of adopting rank 0's values.
        random_seed: Seeds the requests that have no seed. With one, a script repeats exactly.
        device: `"auto"` is a GPU if there is one.
        max_seq_len: The context limit; by default the model's, or what the cache can hold.
        max_batch_size: The most requests that run at once.
        max_num_tokens: The most prompt tokens in a step.
        kv_cache_tokens: The size of the KV cache; by default it follows the free memory.
        enable_prefix_caching: Lets prompts reuse the cached start of earlier ones.
        backend: `"auto"` runs the target natively where it can, and else through transformers.
            `"pytorch"` is TensorRT-LLM's name for it.
        revision: The target's branch, tag or commit on the hub.
        draft_revision: The draft's.
        trust_remote_code: Allows code from a model's repository to run.
        tool_call_parser: The format of tool calls, where the checkpoint does not show it.
        reasoning_parser: The markers of reasoning likewise; `"none"` leaves it in the text.
        progress: Called while loading with `"target"` or `"draft"`, the work done and the total.
        speculative_config: `draft` and `draft_len` as TensorRT-LLM takes them.
        kv_cache_config: `kv_cache_tokens` and `enable_prefix_caching` likewise.
        cuda_graph_config: `None` turns CUDA graphs off.
        **others: TensorRT-LLM's other arguments. Those that only tune its runtime, such as
            `attn_backend`, `enable_chunked_prefill` and `disable_overlap_scheduler`, are logged.
            Those that would change the output are refused.

    Raises:
        TypeError: An argument is unknown.
        ValueError: An argument is bad.
        ModelLoadError: A model cannot be loaded, or the two cannot be paired.
        RankError: The ranks differ, or one of them has failed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module,
        *,
        tokenizer: Any = None,
        draft: str | os.PathLike[str] | torch.nn.Module | Drafter | None = None,
        draft_layers: Sequence[int | Literal["norm"]] | None = None,
        draft_len: int | Literal["auto"] = "auto",
        max_total_draft_tokens: int | None = None,
        verification: Literal["auto", "rejection", "block", "coupled"] = "auto",
        enable_mixed_sampler: bool = True,
        quantization: Literal["int8", "int4"] | None = None,
        draft_quantization: Literal["auto", "int8", "int4"] | None = "auto",
        dtype: str | torch.dtype = "auto",
        adapter: str | os.PathLike[str] | None = None,
        tensor_parallel_size: int | None = None,
        communicator: Any = None,
        strict_ranks: bool = False,
        random_seed: int | None = None,
        device: str | torch.device = "auto",
        max_seq_len: int | None = None,
        max_batch_size: int = 64,
        max_num_tokens: int = 512,
        kv_cache_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        backend: Literal["auto", "native", "transformers", "pytorch"] = "auto",
        revision: str | None = None,
        draft_revision: str | None = None,
        trust_remote_code: bool = False,
        tool_call_parser: Literal["auto", "hermes", "llama3_json", "mistral", "smollm2"] = "auto",
        reasoning_parser: Literal["auto", "none", "think", "mistral"] = "auto",
        progress: Callable[[str, int, int], None] | None = None,
        speculative_config: Any = None,
        kv_cache_config: Any = None,
        cuda_graph_config: Any = _GRAPHS_ON,
        **others: Any,
    ) -> None:
        given: dict[str, Any] = locals() | {"backend": "auto" if backend == "pytorch" else backend}
        LLM_ARGUMENTS.check("LLM", others, inspect.signature(LLM).parameters.keys() - {"others"})
        check_choice("quantization", quantization, (None, "int8", "int4"))
        settings = Settings(**{f.name: given[f.name] for f in fields(Settings) if f.name in given})
        settings = apply_speculative_config(settings, speculative_config)
        settings = apply_runtime_configs(settings, kv_cache_config, cuda_graph_config)
        self._parsers = Parsers(tool_call_parser, reasoning_parser)
        engine = start(settings, communicator)
        self._checkpoint, self._max_seq_len = engine.checkpoint, engine.limits.max_seq_len
        self._engine: Engine | None = engine
        self._template: ChatTemplate | None = None

    @property
    def engine(self) -> Engine:
        """What runs every call. specstep's own programs use it; it is not a stable interface."""
        if self._engine is None:
            raise SpecstepError("this LLM has been shut down")
        return self._engine

    @property
    def chat_jobs(self) -> ChatJobs:
        """Makes jobs of conversations for `engine`, and is no more stable than that."""
        jobs, template = self.engine.jobs, self._template
        if not jobs.tokenizer().chat_template:
            raise RequestError(f"{self._checkpoint.name} has no chat template; send plain prompts")
        if template is None or not template.encoder.is_current():
            template = self._template = ChatTemplate(jobs.tokenizer(), self._parsers)
        return ChatJobs(jobs, template)

    @property
    def tokenizer(self) -> Any:
        """The target's transformers tokenizer, or `None` if it has none."""
        return self._checkpoint.tokenizer

    @property
    def max_seq_len(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return self._max_seq_len

    def get_default_sampling_params(self, **overrides: Any) -> SamplingParams:
        """Returns the sampling values of the target's `generation_config.json`, with overrides.

        They apply only to the calls that are given them.
        """
        return default_sampling_params(self._checkpoint.generation_config, **overrides)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        cache_salt: str | None = None,
        sampling_params: Params = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Completes prompts.

        Args:
            prompts: Strings or lists of token ids, or one of either.
            params: One for all prompts, or one for each. Greedy by default.
            cache_salt: Only prompts with the same salt share cached prefixes.
            sampling_params: TensorRT-LLM's and vLLM's name for `params`.
            **others: Their `use_tqdm` is accepted, and shows nothing.

        Returns:
            One result for each prompt, in order. A request that fails while it runs ends with
            `finish_reason="error"`, and the others go on.

        Raises:
            ValueError: A prompt or its options do not suit the model. Nothing has run.
        """
        GENERATE_ARGUMENTS.check("generate", others, _GENERATE_NAMES)
        create = partial(self.engine.jobs.create, cache_salt=cache_salt)
        return self._run(
            _create_jobs(create, _as_prompts(prompts), _one_of(params, sampling_params))
        )

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        sampling_params: Params = None,
    ) -> list[RequestOutput]:
        """Answers conversations, or one. Otherwise like `generate`.

        An output's `reasoning_content` and `tool_calls` are taken out of its `text`.

        Args:
            conversations: Each a list of messages such as `{"role": "user", "content": "Hello"}`.
                The content may also be a list of parts such as `{"type": "text", "text": "Hello"}`.
                An assistant's message may have `tool_calls`, which `"tool"` messages answer.
            params: As for `generate`.
            tools: In OpenAI's form, or Python functions with type hints and docstrings.
            tool_choice: `"auto"`, `"none"`, `"required"`, or OpenAI's form for one function. The
                last two hold calls to their schemas, as a tool's `strict` does.
            parallel_tool_calls: Whether an answer may have more than one call.
            chat_template_kwargs: Variables for the template, such as `enable_thinking`.
            continue_final_message: Goes on from the last message, instead of answering it.
            cache_salt: As for `generate`.
            sampling_params: As for `generate`.
        """
        if not isinstance(conversations, list | tuple):
            raise bad_value("conversations", conversations, "a list")
        is_single = bool(conversations) and isinstance(conversations[0], Mapping)
        options = ChatOptions.read(
            tools, tool_choice, parallel_tool_calls, chat_template_kwargs, continue_final_message
        )
        create = partial(self.chat_jobs.create, options=options, cache_salt=cache_salt)
        batch = [conversations] if is_single else list(conversations)
        return self._run(_create_jobs(create, batch, _one_of(params, sampling_params)))

    def encode_chat(self, conversation: Conversation, **options: Any) -> list[int]:
        """Applies the chat template, and returns a prompt for any of the other calls.

        The options are those of `chat`, from `tools` to `continue_final_message`. The other calls
        neither constrain an answer's tool calls nor take them out of its text.
        """
        return self.chat_jobs.encode(conversation, ChatOptions.read(**options))

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Completes one prompt, and yields what each step adds. Closing the stream aborts it."""
        job = self.engine.jobs.create(prompt, params, streams=True, cache_salt=cache_salt)
        return self._read(job)

    def generate_async(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
    ) -> Any:
        """Completes one prompt without blocking the event loop: await it for the `RequestOutput`.

        Cancelling it aborts it. With `streaming` it is for `async for`, as in TensorRT-LLM: each
        result then holds all the output so far, and `text_diff` is what its step has added.
        """
        params = _one_of(params, sampling_params)
        if streaming:
            parts = self.stream_async(prompt, params, cache_salt=cache_salt)
            return _running_totals(parts, params.n if params else 1)
        return self._complete_async(prompt, params, cache_salt)

    def stream_async(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """The form of `stream` for `async for`."""
        job = self.engine.jobs.create(prompt, params, streams=True, cache_salt=cache_salt)
        return self._read_async(job)

    def update_weights(
        self,
        weights: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        *,
        draft: bool = False,
    ) -> None:
        """Replaces some or all of the weights, between two steps, and empties the prefix cache.

        The model then computes what a fresh load of the same weights would. Running requests keep
        their tokens so far, and go on under the new weights. If anything is refused, or `weights`
        raises, nothing has changed.

        Args:
            weights: Whole tensors under transformers' names, on any device. They are converted to
                the type that the model was loaded in, and rounded as it was. They are only read.
            draft: Whether they are the draft model's or the head's, rather than the target's.

        Raises:
            ValueError: A name, shape or type is wrong, the checkpoint was stored quantised, or
                ranks that each run the script were given different tensors.
        """
        check_choice("draft", draft, (False, True))
        update_weights(self.engine, weights, "draft" if draft else "target")

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        """Frees the KV caches, and moves a GPU's weights to the host, until `wake_up`.

        Meanwhile running requests wait, new ones are refused, and `update_weights` works.

        Args:
            level: At 2 vLLM discards the weights. Here the host keeps them at either level.
        """
        check_choice("level", level, (1, 2))
        self.engine.call(commands.sleep)

    def wake_up(self, tags: Sequence[Literal["weights", "kv_cache"]] | None = None) -> None:
        """Ends a `sleep`, if there is one. Requests then give what they would have without it.

        Args:
            tags: As in vLLM, `["weights"]` brings back only those, and the sleep goes on.
        """
        if not (tags is None or isinstance(tags, list | tuple)):
            raise bad_value("tags", tags, "a list")
        for tag in tags or ():
            check_choice("each of tags", tag, ("weights", "kv_cache"))
        is_whole = not tags or "kv_cache" in tags
        self.engine.call(commands.wake_up if is_whole else commands.wake_weights)

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix. Running requests are computed again."""
        self.engine.call(commands.reset_prefix_cache)

    def shutdown(self) -> None:
        """Aborts what is running and frees the models. Leaving a `with` block calls it."""
        if self._engine:
            self._engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _run(self, jobs: list[Job]) -> list[RequestOutput]:
        engine = self.engine
        try:
            engine.submit(jobs)
            for job in jobs:
                engine.run_until(job.has_parts)
        finally:
            engine.abort(jobs)
        return [result for job in jobs for result in engine.take_parts(job)]

    async def _complete_async(
        self, prompt: Prompt, params: SamplingParams | None, cache_salt: str | None
    ) -> RequestOutput:
        job = self.engine.jobs.create(prompt, params, streams=False, cache_salt=cache_salt)
        [result] = [part async for part in self._read_async(job)]
        return result

    def _read(self, job: Job) -> Generator[RequestOutput, None, None]:
        with closing(self.engine.read([job])) as steps:
            for parts in steps:
                yield from parts

    async def _read_async(self, job: Job) -> AsyncGenerator[RequestOutput, None]:
        async with aclosing(self.engine.read_async([job])) as steps:
            async for parts in steps:
                for part in parts:
                    yield part


def _create_jobs(create: Callable[..., Job], prompts: list[Any], params: Params) -> list[Job]:
    each: list[Any] = list(params) if isinstance(params, Sequence) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise ValueError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
    jobs: list[Job] = []
    try:
        for prompt, own in zip(prompts, without_shared_state(each), strict=True):
            jobs.append(create(prompt, own, streams=False, beside=jobs[0] if jobs else None))
    except ValueError as error:
        if len(prompts) == 1:
            raise
        raise RequestError(f"prompts[{len(jobs)}]: {error}") from None
    return jobs


async def _running_totals(
    parts: AsyncGenerator[RequestOutput, None], n: int
) -> AsyncGenerator[RequestOutput, None]:
    total = None
    async with aclosing(parts):
        async for part in parts:
            yield (total := add_part(total, part, n))


def _one_of(params: Any, sampling_params: Any) -> Any:
    if params is not None and sampling_params is not None:
        raise ValueError("give params or sampling_params, not both")
    return sampling_params if params is None else params


def _as_prompts(prompts: Any) -> list[Any]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list | tuple):
        raise bad_value("prompts", prompts, "a list of strings or of lists of token ids")
    return [prompts] if prompts and isinstance(prompts[0], Integral) else list(prompts)
