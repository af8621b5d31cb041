"""Stand-ins for TensorRT-LLM 1.4.0rc1's objects, with attributes from its source and no others."""

import enum
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

State = enum.Enum("State", "CONTEXT_INIT GENERATION_IN_PROGRESS GENERATION_COMPLETE")
FinishReason = enum.Enum("FinishReason", "END_ID STOP_WORDS LENGTH CANCELLED")
LogprobMode = enum.StrEnum("LogprobMode", "RAW PROCESSED")


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None


MODULES = {
    "tensorrt_llm": SimpleNamespace(),
    "tensorrt_llm.bindings": SimpleNamespace(LlmRequestState=State),
    "tensorrt_llm.bindings.executor": SimpleNamespace(FinishReason=FinishReason),
    "tensorrt_llm.executor.result": SimpleNamespace(Logprob=Logprob),
    "tensorrt_llm.llmapi": SimpleNamespace(UserProvidedDecodingConfig=SimpleNamespace),
}
_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "top_p_decay"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_ignore_length"),
)


def sampling_config(**options):
    assert options.keys() <= set(_OPTIONS)
    return SimpleNamespace(**dict.fromkeys(_OPTIONS) | options)


@dataclass(slots=True)
class PyResult:
    log_probs: list = field(default_factory=list)

    def append_log_probs(self, log_probs):
        [beam] = log_probs
        self.log_probs += beam


@dataclass(slots=True)
class Request:
    py_request_id: int
    _tokens: list
    sampling_config: object = field(default_factory=sampling_config)
    py_max_new_tokens: int = 8
    py_end_id: int | None = None
    py_original_end_id: int | None = None
    py_beam_width: int = 1
    py_stop_words_list: list[list[int]] | None = None
    py_bad_words: list[list[int]] | None = None
    py_no_repeat_ngram_size: int | None = None
    py_return_log_probs: bool = False
    py_num_logprobs: int = 0
    py_logprobs_mode: LogprobMode = LogprobMode.RAW
    py_logprobs_simple_format: bool = False
    py_embedding_bias: torch.Tensor | None = None
    py_seq_slot: int | None = None
    py_orig_prompt_len: int = 0
    context_remaining_length: int = 0
    state: State = State.CONTEXT_INIT
    py_draft_tokens: list = field(default_factory=list)
    py_draft_tokens_effective_len: int | None = None
    py_disable_speculative_decoding: bool = False
    py_draft_pages_allocated: int = 0
    py_num_draft_tokens_verified: int = 0
    py_num_accepted_draft_tokens: int = 0
    py_rewind_len: int = 0
    py_decoding_iter: int = 0
    py_result: PyResult = field(default_factory=PyResult)
    _finish_reason: FinishReason | None = None

    def __post_init__(self):
        self.py_orig_prompt_len, self.py_seq_slot = len(self._tokens), self.py_request_id

    def get_tokens(self, beam):
        return [list(self._tokens)][beam]

    def add_new_token(self, token, beam):
        assert type(token) is int and beam == 0 and self._finish_reason is None
        self._tokens.append(token)

    def finish_by(self, reason, beam):
        assert beam == 0 and self._finish_reason is None
        self.state, self._finish_reason = State.GENERATION_COMPLETE, reason


def output_of(request):
    return request.get_tokens(0)[request.py_orig_prompt_len :]


def scheduled(contexts=(), generations=()):
    return SimpleNamespace(context_requests=list(contexts), generation_requests=list(generations))


def run_executor_loop(requests, table, sampler, drafter, skips=lambda step: False):
    """Makes the executor's calls in its order, with `table[token]` as the logits after `token`."""
    step = 0
    for request in requests:
        sampler.validate_request(request)
    while active := [r for r in requests if r.state != State.GENERATION_COMPLETE]:
        contexts = [r for r in active if r.state == State.CONTEXT_INIT]
        batch = scheduled(contexts, [r for r in active if r.state != State.CONTEXT_INIT])
        assert drafter.draft_len_schedule is None
        speculates = drafter.should_use_spec_decode(active, 8, 8192, 4) and not skips(step)
        k, step = drafter.max_draft_len * speculates, step + 1
        for request in batch.generation_requests:
            request.py_draft_tokens, request.py_draft_pages_allocated = [0] * k, k
        drafter.prepare_resources(batch)
        if speculates:
            drafter.prepare_draft_tokens(batch, None)
            drafter.pad_draft_tokens_for_cuda_graph(batch, None)
        assert all(len(r.py_draft_tokens) == k for r in batch.generation_requests)

        ordered = [*contexts, *batch.generation_requests]
        fed = [token for r in ordered for token in (r.get_tokens(0)[-1], *r.py_draft_tokens)]
        sampler.setup_sampler_step(batch)
        state = sampler.sample_async(batch, {"logits": table[fed]}, range(len(contexts) + 1))
        for request in contexts:
            request.state = State.GENERATION_IN_PROGRESS
        sampler.update_requests(state, None)
        for request in active:
            if request.state == State.GENERATION_COMPLETE:
                drafter.free_resources(request)
                sampler.release_request(request)
        drafter.update_resources(batch)
    return [output_of(request) for request in requests]
