"""Compares the logits of EAGLE heads with those of the code that trains them.

Each implementation builds heads with random weights, saves them, and drafts a few steps after a
random text. specstep then loads each folder unchanged, and must agree within 1e-4 in float32.

The implementations need packages that specstep does not, so they run in another interpreter. Give
any of these:

    python scripts/oracles/eagle.py --python ENV/bin/python --speculators --modelopt
        --authors EAGLE --specforge SpecForge --deepspec DeepSpec

The first two must be installed there. The others are checkouts of SafeAILab/EAGLE,
sgl-project/SpecForge and deepseek-ai/DeepSpec.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

Reference: TypeAlias = Callable[[list[int], list[int]], Tensor]
"""From settled tokens and some drafts after them to the head's next `[draft vocab]` logits."""
Case: TypeAlias = tuple[str, Reference, Tensor | None]
"""The name of a head's folder, its reference, and the target's ids of its tokens if it has few."""

TOLERANCE = 1e-4
DEPTH, WIDTH, VOCAB, DRAFT_VOCAB, LENGTH, STEPS = 9, 64, 120, 50, 23, 4
SHAPE: dict[str, Any] = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
KEPT = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))[:DRAFT_VOCAB].sort().values
OFFSETS = KEPT - torch.arange(DRAFT_VOCAB)
REDUCED: dict[str, Any] = {"draft_vocab_size": DRAFT_VOCAB}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCH | {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1}


def _randomise(module: Any) -> Any:
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape)
        is_matrix, is_norm = parameter.dim() == 2, "norm" in name
        parameter.data = noise * parameter.shape[-1] ** -0.5 if is_matrix else 0.2 * noise + is_norm
    return module.eval()


def _states(target: Any, tokens: list[int], layers: list[int]) -> Tensor:
    """Returns `[1, tokens - 1, layers * hidden]`, from transformers' `hidden_states`."""
    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], dim=-1)


def _stepping(first: Callable[[list[int]], Tensor], step: Callable[..., Any]) -> Reference:
    """`step(ids, states)` runs all rows again, and gives their logits and their next states."""

    def reference(tokens: list[int], drafts: list[int]) -> Tensor:
        states = first(tokens)
        for depth in range(len(drafts) + 1):
            logits, outputs = step(torch.tensor([tokens[1:] + drafts[:depth]]), states)
            states = torch.cat((states, outputs[:, -1:]), dim=1)
        return logits[0, -1]

    return reference


def _speculators_reference(target: Any, head: Any) -> Reference:
    """Its forward pass takes the target's states only, so the head's own go in behind `fc`."""

    def step(ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        logits, inputs = [], []
        with (
            head.fc.register_forward_hook(lambda *_: states),
            head.lm_head.register_forward_hook(lambda _, __, output: logits.append(output)),
            head.layers[0].register_forward_pre_hook(lambda _, given: inputs.append(given[0])),
        ):
            taps = torch.zeros(*ids.shape, head.fc.in_features)
            head(taps, ids, torch.zeros_like(ids), ttt_steps=2)
        return logits[0], inputs[1][..., WIDTH:]

    def first(tokens: list[int]) -> Tensor:
        fused, ids = [], torch.tensor([tokens[1:]])
        with head.fc.register_forward_hook(lambda _, __, output: fused.append(output)):
            head(_states(target, tokens, head.target_layer_ids), ids, torch.zeros_like(ids))
        return fused[0]

    return _stepping(first, step)


def speculators(target: Any, folder: Path) -> Iterator[Case]:
    """Heads from speculators' `Eagle3DraftModel`, as its trainer builds them."""
    from speculators.models.eagle3.core import Eagle3DraftModel
    from transformers import AutoConfig

    window: dict[str, Any] = {"sliding_window": 5, "use_sliding_window": True}
    window |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    biases = {"attention_bias": True, "mlp_bias": True}
    cases: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "plain": ({}, {}),
        "norm_before_residual": ({"norm_before_residual": True}, {}),
        "norm_before_fc": ({"norm_before_fc": True}, {}),
        "eagle3.1": ({"fc_norm": True, "norm_output": True}, {}),
        "whole vocabulary": ({"draft_vocab_size": VOCAB}, {}),
        "four taps": ({"target_layer_ids": [0, 3, 5, 8]}, {}),
        "two layers": ({"norm_output": True}, {"num_hidden_layers": 2}),
        "qwen3": ({}, {"model_type": "qwen3", "head_dim": 32}),
        "qwen3, two layers, window": ({}, {"model_type": "qwen3", "head_dim": 32} | window),
        "biases, window": ({"norm_before_residual": True}, biases | window),
        "llama3 rope": ({}, {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
        "yarn": ({}, {"rope_parameters": YARN | {"rope_theta": 500.0, "factor": 8.0}}),
    }
    for name, (options, layer) in cases.items():
        options = REDUCED | {"norm_before_residual": False} | options
        is_reduced = options["draft_vocab_size"] < VOCAB
        maps = {"t2d": torch.isin(torch.arange(VOCAB), KEPT), "d2t": OFFSETS} if is_reduced else {}
        head = Eagle3DraftModel.from_training_args(
            AutoConfig.for_model(**{"model_type": "llama"} | SHAPE | layer),
            verifier_name_or_path=str(folder / "target"),
            draft_attn_impl="eager",
            ttt_steps=3,
            **options | maps,
        )
        _randomise(head).save_pretrained(folder / name)
        yield name, _speculators_reference(target, head), KEPT if is_reduced else None


def _authors_reference(target: Any, head: Any, is_third: bool) -> Reference:
    def reference(tokens: list[int], drafts: list[int]) -> Tensor:
        states = _states(target, tokens, [2, DEPTH // 2, DEPTH - 3] if is_third else [-1])
        cache = None
        for ids in (tokens[1:], *([draft] for draft in drafts)):
            states, cache = head(states, torch.tensor([ids]), past_key_values=cache, use_cache=True)
            states = states[:, -1:]
        return (head.lm_head(head.norm(states)) if is_third else target.lm_head(states))[0, 0]

    return reference


def authors(target: Any, folder: Path) -> Iterator[Case]:
    """Heads from `cnets.py` and `cnets1.py`, each as a pickle beside its config."""
    from eagle.model import cnets, cnets1

    cases: dict[str, dict[str, Any]] = {
        "eagle3": REDUCED,
        "eagle3, whole vocabulary": {"draft_vocab_size": VOCAB, "rope_theta": 500.0},
        "eagle3, narrower": REDUCED | {"hidden_size": 32, "target_hidden_size": WIDTH},
        "eagle1": {},
        "eagle1, no bias": {"bias": False, "rope_theta": 500.0},
        "eagle1, qwen2": {"model_type": "qwen2", "qkv_bias": True, "sliding_window": 5},
        "eagle1, two layers": {"num_hidden_layers": 2},
        "eagle1, linear rope": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    }
    common: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
    }
    common |= SHAPE | {"pad_token_id": 0, "pretraining_tp": 1, "rope_scaling": None}
    for name, changes in cases.items():
        config, is_third = common | changes, "draft_vocab_size" in changes
        # Their config class needs transformers 4, and the models only read its attributes.
        build = (cnets if is_third else cnets1).Model
        head = _randomise(build(argparse.Namespace(**config), bias=config.get("bias", True)))
        if is_reduced := changes.get("draft_vocab_size") == DRAFT_VOCAB:
            head.d2t.copy_(OFFSETS)
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        torch.save(head.state_dict(), folder / name / "pytorch_model.bin")
        yield name, _authors_reference(target, head, is_third), KEPT if is_reduced else None


def _specforge_reference(target: Any, head: Any, layers: list[int]) -> Reference:
    def step(ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.arange(ids.shape[1])[None]
        outputs = head.backbone(head.embed_input_ids(ids), states, None, None, positions)
        return head.compute_logits(outputs), outputs

    return _stepping(lambda t: head.project_hidden_states(_states(target, t, layers)), step)


def specforge(target: Any, folder: Path) -> Iterator[Case]:
    """Heads from `llama3_eagle.py`. `norm_output` is left out: its meaning there has changed."""
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
    from transformers import LlamaConfig

    scales = {"mscale": 1.0, "mscale_all_dim": 0.7, "rope_theta": 500.0, "factor": 8.0}
    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "listed layers": {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 4, 7]}},
        "fc_norm": {"fc_norm": True, "head_dim": 32, "sliding_window": 5},
        "narrower": {"hidden_size": 32, "target_hidden_size": WIDTH, "fc_norm": True},
        "llama3 rope": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
        "yarn": {"rope_parameters": YARN | scales},
    }
    for name, changes in cases.items():
        head = LlamaForCausalLMEagle3(LlamaConfig.from_dict(SHAPE | changes | REDUCED))
        head.d2t.copy_(OFFSETS)
        _randomise(head).save_pretrained(folder / name)
        outputs = [1, 4, 7] if "eagle_config" in changes else [1, DEPTH // 2 - 1, DEPTH - 4]
        yield name, _specforge_reference(target, head, [layer + 1 for layer in outputs]), KEPT


def _modelopt_reference(model: Any) -> Reference:
    def step(ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        mask = model._prepare_decoder_attention_mask(None, ids.shape, 0, ids.device, states.dtype)
        embeddings = model.get_input_embeddings()(ids)
        _, outputs, logits, _ = model._eagle_forward(states, embeddings, mask, None)
        return logits, outputs

    def first(tokens: list[int]) -> Tensor:
        model.model(torch.tensor([tokens[:-1]]))
        return model.eagle_module.fc(model.pop_and_gather_aux_hiddens())

    model.eagle_module._maybe_init_rope()
    return _stepping(first, step)


def modelopt(target: Any, folder: Path) -> Iterator[Case]:
    """Heads from ModelOpt's exporter. Its own hooks choose the target's states."""
    import modelopt.torch.speculative as speculative
    from modelopt.torch.speculative.config import eagle3_default_config

    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "reduced": REDUCED,
        "listed layers": {"eagle_aux_hidden_state_layer_ids": [0, 3, 5, DEPTH - 1]},
        "two layers, own output layer": {"num_hidden_layers": 2, "has_lm_head": True},
        "llama3 rope": {"rope_scaling": LLAMA3 | {"rope_theta": 500.0}, "rope_theta": 500.0},
    }
    for name, changes in cases.items():
        model = type(target).from_pretrained(folder / "target")
        shape = eagle3_default_config | SHAPE | {"head_dim": 16} | changes
        # By default the exporter adds a YaRN scaling that the model in memory does not have.
        settings = {"eagle_export_rope_scaling": {}, "eagle_use_torch_compile": False}
        speculative.convert(model, [("eagle", settings | {"eagle_architecture_config": shape})])
        if is_reduced := "draft_vocab_size" in changes:
            model.eagle_module.d2t.copy_(OFFSETS)
        _randomise(model.eagle_module)
        model.eval().get_exporter().export(folder / name)
        yield name, _modelopt_reference(model), KEPT if is_reduced else None


def _deepspec_reference(target: Any, head: Any) -> Reference:
    from deepspec.modeling.eagle3.common import extract_eagle3_context_feature

    def step(ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        outputs = head(states, ids, attention_mask=torch.ones_like(ids), return_logits=True)
        return outputs.draft_logits, outputs.hidden_states

    def first(tokens: list[int]) -> Tensor:
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        return head.fc(extract_eagle3_context_feature(states, head.target_layer_ids))

    return _stepping(first, step)


def deepspec(target: Any, folder: Path) -> Iterator[Case]:
    """Heads from DeepSpec's `Qwen3Eagle3Model`."""
    from deepspec.modeling.eagle3.qwen3.config import build_draft_config
    from deepspec.modeling.eagle3.qwen3.modeling import Qwen3Eagle3Model
    from transformers import Qwen3Config

    for name, count in (("one layer", 1), ("two layers", 2)):
        arguments = argparse.Namespace(
            target_layer_ids=[0, 2, 3, 5, 7],
            ttt_length=3,
            step_loss_decay=0.8,
            draft_num_hidden_layers=count,
            target_model_name_or_path="target",
        )
        like = Qwen3Config.from_dict(SHAPE | {"num_hidden_layers": DEPTH})
        config = build_draft_config(target_config=like, model_args=arguments)
        config._attn_implementation = "eager"
        head = _randomise(Qwen3Eagle3Model(config))
        head.save_pretrained(folder / name)
        yield name, _deepspec_reference(target, head), None


ORACLES = {f.__name__: f for f in (speculators, modelopt, authors, specforge, deepspec)}


@torch.no_grad()
def record(oracle: str, folder: Path) -> None:
    """Writes a target, an oracle's heads, and their logits along their own greedy drafts."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    target = _randomise(
        LlamaForCausalLM(LlamaConfig.from_dict(SHAPE | {"num_hidden_layers": DEPTH}))
    )
    target.save_pretrained(folder / "target")
    records = {}
    for name, reference, kept in ORACLES[oracle](target, folder):
        tokens, drafts = torch.randint(VOCAB, (LENGTH,)).tolist(), list[int]()
        expected = torch.full((STEPS, VOCAB), -torch.inf)
        for row in expected:
            row[torch.arange(VOCAB) if kept is None else kept] = reference(tokens, drafts)
            drafts.append(int(row.argmax()))
        records[name] = (tokens, drafts, expected)
    torch.save(records, folder / "logits.pt")


def compare(folder: Path) -> Iterator[tuple[str, float]]:
    """Gives, for each recorded head, the largest difference of a logit from specstep's."""
    from specstep import load_engine
    from specstep.core.feed import Feed

    for name, (tokens, drafts, expected) in torch.load(folder / "logits.pt").items():
        target = load_engine(folder / "target", device="cpu", kv_cache_tokens=256)
        head = load_engine(folder / name, draft_for=target, quantization=None)
        feeds = [Feed(0, tokens, LENGTH - 1, hidden_layers=head.hidden_layers)]
        head.observe(feeds, target.forward(feeds))
        rows = [head.forward([Feed(0, tokens, LENGTH, drafts[:k], 1)]) for k in range(STEPS)]
        logits = torch.cat(rows)
        yield name, float((logits - expected).where(logits != expected, 0).abs().max())


def main() -> int:
    """Runs the oracles that were named, and returns 1 if any head differs."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", default=sys.executable, help="the oracles' interpreter")
    for oracle in ("speculators", "modelopt"):
        parser.add_argument(f"--{oracle}", action="store_const", const="")
    for oracle in ("authors", "specforge", "deepspec"):
        parser.add_argument(f"--{oracle}", metavar="CHECKOUT")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    arguments = vars(parser.parse_args())
    chosen = {oracle: arguments[oracle] for oracle in ORACLES if arguments[oracle] is not None}
    if not chosen:
        parser.error("name at least one implementation")
    if arguments["record"]:
        [(oracle, checkout)] = chosen.items()
        # This file's folder would come first, and its name is that of the authors' package.
        sys.path[:1] = [checkout] if checkout else []
        record(oracle, arguments["record"])
        return 0
    agree = True
    for oracle, checkout in chosen.items():
        with tempfile.TemporaryDirectory() as folder:
            option = f"--{oracle}={checkout}" if checkout else f"--{oracle}"
            command = [arguments["python"], __file__, option, "--record", folder]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
            if run.returncode:
                sys.exit(f"{oracle} did not run:\n{run.stderr[-3000:]}")
            for name, difference in compare(Path(folder)):
                agree &= (passed := difference <= TOLERANCE)
                print(f"{oracle:12} {name:30} {difference:.1e} {'ok' if passed else 'DIFFERS'}")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
