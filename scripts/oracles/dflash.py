"""Compares specstep's DFlash and DSpark logits with speculators' own, on random weights.

Run it in an environment with speculators and specstep: `python scripts/oracles/dflash.py`.
speculators saves each head. It then scores every block that specstep drafted while generating,
given the same drafts. The exit status is 1 if any logit differs by more than 1e-4.
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3ForCausalLM

from specstep import (
    LlmRequest,
    ModelDrafter,
    PyExecutor,
    SamplingParams,
    TorchSampler,
    load_engine,
)

TOLERANCE = 1e-4
VOCAB, DEPTH, BLOCK_SIZE, PROMPT, NEW_TOKENS = 96, 8, 6, 13, 30
SHAPE: dict[str, Any] = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
# speculators counts a window back from the anchor, and specstep from each row. So the window
# covers the text here, and these cases test the direction of attention.
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": PROMPT + NEW_TOKENS + BLOCK_SIZE,
}
# With a short window in causal layers, the two still agree on the anchor's own draft.
SHORT = SLIDING | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}
REDUCED = {"draft_vocab_size": VOCAB // 3}
# The algorithm, the head's options, and those of its layers.
CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "DFlash": ("dflash", {}, {}),
    "DFlash, reduced vocabulary": ("dflash", REDUCED, {"attention_bias": True}),
    "DFlash, from the anchor": ("dflash", {"sample_from_anchor": True}, {}),
    "DFlash, causal sliding layer": ("dflash", {}, SLIDING),
    "DFlash, two-way sliding layer": ("dflash", {"sliding_window_non_causal": True}, SLIDING),
    "DSpark": ("dspark", {}, {}),
    "DSpark, reduced vocabulary": ("dspark", REDUCED, SLIDING),
    "DSpark, gated": ("dspark", REDUCED | {"markov_head_type": "gated"}, {}),
    "DSpark, short window, first drafts": ("dspark", {}, SHORT),
    "DSpark, not from the anchor": ("dspark", {"sample_from_anchor": False}, {}),
}


def randomise(model: nn.Module) -> None:
    """Draws all trainable weights anew, so that no norm is the identity."""
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape)
        if weight.requires_grad and weight.dim() == 2:
            weight.data = noise * weight.shape[1] ** -0.5
        elif weight.requires_grad:
            weight.data = 0.2 * noise + ("norm" in name)


def save_target(folder: Path) -> Any:
    """Saves and returns a random Qwen3."""
    target: Any = Qwen3ForCausalLM(Qwen3Config(**SHAPE, num_hidden_layers=DEPTH))
    randomise(target)
    target.save_pretrained(folder)
    words = WordLevel({str(token): token for token in range(VOCAB)}, "0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    return target.eval()


def save_head(folder: Path, target: Path, case: str) -> Any:
    """Has speculators build a head as its trainer does, and save it."""
    algorithm, options, layer_options = CASES[case]
    module = import_module(f"speculators.models.{algorithm}.core")
    kind = module.DSparkDraftModel if algorithm == "dspark" else module.DFlashDraftModel
    options = {"draft_vocab_size": VOCAB, "markov_rank": 8} | options
    if (count := options["draft_vocab_size"]) < VOCAB:
        kept = torch.arange(count) * 3 + 1
        options["t2d"] = torch.isin(torch.arange(VOCAB), kept)
        options["d2t"] = kept - torch.arange(count)
    head = kind.from_training_args(
        Qwen3Config(**SHAPE, **layer_options, num_hidden_layers=2),
        verifier_name_or_path=str(target),
        target_layer_ids=[1, 4, 7],
        block_size=BLOCK_SIZE,
        mask_token_id=VOCAB - 1,
        draft_attn_impl="eager",
        **options,
    )
    randomise(head)
    head.save_pretrained(folder)
    return head.eval()


def our_blocks(target: Path, head: Path) -> list[tuple[list[int], list[int], Tensor]]:
    """Generates, and gives each step's settled tokens, drafts and `[drafts, vocab]` logits."""
    engine = load_engine(target, device="cpu")
    draft = load_engine(head, draft_for=engine, quantization=None)
    limits: dict[str, Any] = {"max_seq_len": 128, "max_num_sequences": 1, "max_beam_width": 1}
    args = TorchSampler.Args(**limits, max_draft_len=BLOCK_SIZE, enable_mixed_sampler=True)
    sampler = TorchSampler(args)
    executor = PyExecutor(engine, sampler, ModelDrafter(draft, sampler, BLOCK_SIZE))
    params = SamplingParams(temperature=2, seed=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    request, blocks = LlmRequest(0, torch.randint(VOCAB, (PROMPT,)).tolist(), params), []
    executor.add_request(request)
    while executor.has_requests:
        tokens = list(request.tokens)
        executor.step()
        if request.py_draft_logits is not None:
            blocks.append((tokens, list(request.py_draft_tokens), request.py_draft_logits.clone()))
    return blocks


@torch.no_grad()
def their_block(target: Any, head: Any, tokens: list[int], drafts: list[int]) -> Tensor:
    """Gives the `[drafts, vocab]` logits that speculators' loss sees for this anchor."""
    ids = torch.tensor([tokens + drafts + [0] * BLOCK_SIZE])
    states = target(ids, output_hidden_states=True).hidden_states
    taps = torch.cat([states[layer] for layer in head.target_layer_ids], dim=-1)
    is_anchor = (torch.arange(ids.shape[1]) == len(tokens) - 1)[None]
    with patch(f"{type(head).__module__}.compute_metrics", return_value=(None, {})) as loss:
        head(taps, ids, is_anchor, states[-1], torch.zeros_like(ids), max_anchors=1)
    logits = loss.call_args.args[0][0, 0 if head.config.sample_from_anchor else 1 :][: len(drafts)]
    if head.d2t is None:
        return logits
    kept = head.d2t + torch.arange(len(head.d2t))
    return torch.full((len(logits), VOCAB), -torch.inf).index_copy(1, kept, logits)


def main() -> int:
    """Prints each case's largest difference."""
    torch.manual_seed(0)
    passed = True
    with tempfile.TemporaryDirectory() as name:
        target_folder = Path(name, "target")
        target = save_target(target_folder)
        for index, case in enumerate(CASES):
            folder = Path(name, str(index))
            head, blocks = save_head(folder, target_folder, case), our_blocks(target_folder, folder)
            if CASES[case][2] is SHORT:
                blocks = [(tokens, drafts[:1], logits[:1]) for tokens, drafts, logits in blocks]
            ours = torch.cat([logits for *_, logits in blocks])
            theirs = torch.cat([their_block(target, head, *block[:2]) for block in blocks])
            difference = float((ours - theirs).abs().where(ours != theirs, 0).max())
            passed &= difference <= TOLERANCE
            print(f"{case}: {len(ours)} drafts in {len(blocks)} blocks, within {difference:.1e}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
