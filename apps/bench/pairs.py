"""Times the pairs that leave the native path: transformers, a hybrid, and two tokenizers."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import rich.table
import torch

from specstep.core.feed import Feed
from specstep.core.results import SpeculationStats
from specstep.core.sampling_params import SamplingParams
from specstep.llm import LLM
from specstep.models.loaded_model import LoadedModel
from specstep.models.loading import EngineOptions, load_engine

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOREIGN_DRAFT = "distilbert/distilgpt2"
ROWS = ("transformers", "hybrid", "tokenizers")
QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
)
DRAFT_LEN = 3

# Nemotron-H 8B's proportions and state size at a quarter of its width, with half of its layers.
_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp"}
HYBRID = {
    "layers_block_type": [_KINDS[kind] for kind in "M-M-M-M*-M-M-M-M-M*-M-M-M-"],
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 5376,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 32,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "ssm_state_size": 128,
}
_HYBRID_CONTEXT = 64


def run_pairs_benchmark(
    rows: Sequence[str] = ROWS,
    *,
    target: str = TARGET,
    draft: str = DRAFT,
    foreign_draft: str = FOREIGN_DRAFT,
    max_tokens: int = 48,
) -> dict[str, Any]:
    """Measures greedy decoding of one request at a time on the CPU, prompts left out of the time.

    Args:
        rows: Some of `ROWS`.
        target: A model with a chat template.
        draft: One with the same tokenizer, for the target on the transformers back end.
        foreign_draft: One with another tokenizer, for the target on its usual back end.
        max_tokens: The length of each answer.

    Returns:
        Plain data, with an entry for each row. Speeds are in tokens a second.
    """
    result: dict[str, Any] = {"threads": torch.get_num_threads(), "target": target}
    if "transformers" in rows:
        with LLM(target, draft=draft, backend="transformers", device="cpu") as llm:
            result["transformers"] = _compare(llm, max_tokens, fixed=DRAFT_LEN) | {"draft": draft}
    if "hybrid" in rows:
        result["hybrid"] = time_hybrid_passes(HYBRID)
    if "tokenizers" in rows:
        with LLM(target, draft=foreign_draft, device="cpu") as llm:
            speeds = _compare(llm, max_tokens, auto=None, fixed=DRAFT_LEN)
            result["tokenizers"] = speeds | {"draft": foreign_draft}
    return result


def time_hybrid_passes(shape: dict[str, Any], repeats: int = 24) -> dict[str, float]:
    """Times a Nemotron-H with random weights on one row, and on four of which two are refused."""
    checkpoint = LoadedModel(_random_hybrid(shape))
    engine = load_engine(checkpoint, EngineOptions(max_batch_size=1))
    tokens = torch.randint(engine.vocab_size, (_HYBRID_CONTEXT + 5 * repeats,)).tolist()
    engine.forward([Feed(0, tokens, _HYBRID_CONTEXT)])

    def step(num_drafts: int) -> float:
        length, start = engine.num_cached(0) + 1, time.perf_counter()
        engine.forward([Feed(0, tokens, length, tokens[length:][:num_drafts], 1 + num_drafts)])
        engine.truncate(0, length + num_drafts // 2)
        return 1000 * (time.perf_counter() - start)

    times = [(step(0), step(DRAFT_LEN)) for _ in range(repeats)]
    one, four = map(statistics.median, zip(*times, strict=True))
    parameters = checkpoint.model.num_parameters()
    return {"parameters": parameters, "one_row_ms": one, "four_rows_ms": four, "ratio": four / one}


def _random_hybrid(shape: dict[str, Any]) -> Any:
    from transformers import NemotronHConfig, NemotronHForCausalLM

    with torch.device("meta"):
        model: Any = NemotronHForCausalLM(NemotronHConfig(**shape))
    model = model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    noise = torch.randn(2**20 + 1, generator=torch.Generator().manual_seed(0)).bfloat16()
    for weight in model.parameters():
        # Drawing every weight would take longer than the benchmark.
        values = noise.repeat(-(-weight.numel() // len(noise)))[: weight.numel()].view_as(weight)
        weight.copy_(values * weight.shape[-1] ** -0.5 + (weight.dim() == 1))
    return model


def _compare(llm: LLM, max_tokens: int, **draft_lens: int | None) -> dict[str, Any]:
    """Runs plain decoding and each draft length in turn, so that all meet the same machine."""
    runs: dict[str, list[tuple[float, list[int], SpeculationStats]]] = {}
    for question in QUESTIONS:
        prompt = llm.encode_chat([{"role": "user", "content": question}])
        for name, draft_len in {"plain": 0, **draft_lens}.items():
            params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, draft_len=draft_len)
            runs.setdefault(name, []).append(_decode(llm, prompt, params))

    result = {}
    for name, own in runs.items():
        seconds, texts, stats = zip(*own, strict=True)
        total = sum(stats, SpeculationStats())
        result[name] = {
            "speed": sum(map(len, texts)) / sum(seconds),
            "speedup": sum(run[0] for run in runs["plain"]) / sum(seconds),
            "acceptance": total.acceptance_rate,
            "tokens_a_step": len(own) * max_tokens / total.steps,
            "same_text": list(texts) == [run[1] for run in runs["plain"]],
        }
    return result


def _decode(
    llm: LLM, prompt: list[int], params: SamplingParams
) -> tuple[float, list[int], SpeculationStats]:
    """Returns the seconds and the tokens after the first token, and how speculation went."""
    stream = llm.stream(prompt, params)
    next(stream)
    start, parts = time.perf_counter(), list(stream)
    seconds = time.perf_counter() - start
    tokens = [token for part in parts for output in part.outputs for token in output.token_ids]
    return seconds, tokens, parts[-1].speculation


def render(result: dict[str, Any]) -> rich.table.Table:
    """Lays out the result of `run_pairs_benchmark`."""
    table = rich.table.Table(title=f"Other pairs, {result['threads']} threads", box=None)
    table.add_column("Case")
    for name in ("Plain", "Drafted", "Ratio", "Accepted", "Same text"):
        table.add_column(name, justify="right")
    cases = {"transformers": "Through transformers", "tokenizers": "Two tokenizers"}
    for row, case in cases.items():
        for name, length in (("fixed", DRAFT_LEN), ("auto", "auto")):
            if run := result.get(row, {}).get(name):
                table.add_row(
                    f"{case}, draft_len={length}",
                    f"{result[row]['plain']['speed']:.1f} tok/s",
                    f"{run['speed']:.1f} tok/s",
                    f"{run['speedup']:.2f}x",
                    f"{run['acceptance']:.0%}",
                    "yes" if run["same_text"] else "no",
                )
    if hybrid := result.get("hybrid"):
        table.add_row(
            f"Nemotron-H {hybrid['parameters'] / 1e6:.0f}M, 1 row and 4",
            f"{hybrid['one_row_ms']:.1f} ms",
            f"{hybrid['four_rows_ms']:.1f} ms",
            f"{hybrid['ratio']:.2f}x",
        )
    return table
