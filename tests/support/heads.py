"""Random draft heads, each with a reference that is put together from transformers' layers.

A reference maps settled tokens and some drafts after them to the head's next logits, with no cache.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2 import modeling_qwen2 as qwen2

from specstep import ModelDrafter, PyExecutor, load_engine
from support.checkpoints import LOG_ZERO, VOCAB_SIZE, tiny_checkpoint
from support.engines import make_sampler

DEPTH, WIDTH = 7, 64
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-5,
}
# With so few tokens allowed, even a random head is often right.
FEW_TOKENS = [0, 2, 4]


@dataclass
class Head:
    target: Path
    draft: Path | str
    reference: object


def write_head(path, config, tensors, *, pickled=False):
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    if pickled:
        torch.save(tensors, path / "pytorch_model.bin")
    else:
        # Older safetensors write in place, under any model that has the file mapped.
        (path / "model.safetensors").unlink(missing_ok=True)
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path


def randomised(module):
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape)
        is_matrix, is_norm = parameter.dim() == 2, "norm" in name
        parameter.data = noise * parameter.shape[-1] ** -0.5 if is_matrix else 0.2 * noise + is_norm
    return module.requires_grad_(False)


def target_states(target):
    """Returns the target in transformers, and a function from tokens to its hidden states."""
    model = AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)

    def states(tokens):
        outputs = model(torch.tensor([tokens]), output_hidden_states=True)
        return [each[0] for each in outputs.hidden_states]

    return model, states


def _attention_inputs(config, count):
    positions = torch.arange(count)[None]
    rotary = llama.LlamaRotaryEmbedding(config)(torch.zeros(1), positions)
    mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
    return {"position_embeddings": rotary, "attention_mask": mask}


def _shifted_reference(first_states, step):
    """`step(tokens, states)` gives each row's logits and its next state."""

    def reference(tokens, drafts):
        states = first_states(tokens[:-1])
        for depth in range(len(drafts) + 1):
            logits, outputs = step(torch.tensor([*tokens[1:], *drafts[:depth]]), states)
            states = torch.cat((states, outputs[-1:]))
        return logits[-1]

    return reference


def eagle3(folder, family="llama"):
    """In the authors' layout, with a reduced vocabulary."""
    target = tiny_checkpoint(folder / "target", family, num_hidden_layers=DEPTH)
    (model, states), config = (
        target_states(target),
        LlamaConfig(**SHAPE, attn_implementation="eager"),
    )
    layer, ids = llama.LlamaDecoderLayer(config, 0), torch.arange(0, 200, 2)
    for name in ("q_proj", "k_proj", "v_proj"):
        outputs = getattr(layer.self_attn, name).out_features
        setattr(layer.self_attn, name, nn.Linear(2 * WIDTH, outputs, bias=False))
    layer.hidden_norm, norm = llama.LlamaRMSNorm(WIDTH, 1e-5), llama.LlamaRMSNorm(WIDTH, 1e-5)
    fc, lm_head = nn.Linear(3 * WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, len(ids), bias=False)
    head = randomised(
        nn.ModuleDict({"midlayer": layer, "fc": fc, "norm": norm, "lm_head": lm_head})
    )

    def step(tokens, g):
        embeddings = layer.input_layernorm(model.model.embed_tokens(tokens))
        joined = torch.cat((embeddings, layer.hidden_norm(g)), dim=1)
        x = g + layer.self_attn(joined[None], **_attention_inputs(config, len(g)))[0][0]
        z = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((len(z), VOCAB_SIZE), -torch.inf).index_copy(1, ids, lm_head(norm(z)))
        return logits, z

    def read(tokens):
        every = states(tokens)
        return fc(torch.cat((every[2], every[DEPTH // 2], every[DEPTH - 3]), dim=1))

    tensors = head.state_dict() | {"d2t": ids - torch.arange(len(ids))}
    stored = SHAPE | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(ids)}
    draft = write_head(folder / "head", stored | {"model_type": "llama"}, tensors, pickled=True)
    return Head(target, draft, _shifted_reference(read, step))


def eagle1(folder):
    target = tiny_checkpoint(folder / "target", num_hidden_layers=3)
    (model, states), config = (
        target_states(target),
        LlamaConfig(**SHAPE, attn_implementation="eager"),
    )
    layer, fc = llama.LlamaDecoderLayer(config, 0), nn.Linear(2 * WIDTH, WIDTH)
    layer.input_layernorm = nn.Identity()
    head = randomised(nn.ModuleDict({"layers": nn.ModuleList([layer]), "fc": fc}))

    def step(tokens, before):
        x = fc(torch.cat((model.model.embed_tokens(tokens), before), dim=1))
        z = layer(x[None], **_attention_inputs(config, len(x)))[0]
        return model.lm_head(z), z

    stored = SHAPE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    draft = write_head(folder / "head", stored, head.state_dict())
    return Head(target, draft, _shifted_reference(lambda tokens: states(tokens)[-1], step))


def mimo(folder):
    target = tiny_checkpoint(folder / "target", "qwen2", num_hidden_layers=3)
    model, states = target_states(target)
    stored = json.loads((target / "config.json").read_text())
    config = Qwen2Config(**stored, attn_implementation="eager")
    layer = qwen2.Qwen2DecoderLayer(config, 0)
    for name in ("token", "hidden", "final"):
        setattr(layer, f"{name}_layernorm", qwen2.Qwen2RMSNorm(WIDTH, config.rms_norm_eps))
    layer.input_proj = nn.Linear(2 * WIDTH, WIDTH, bias=False)
    randomised(layer)

    def step(tokens, before):
        embeddings = layer.token_layernorm(model.model.embed_tokens(tokens))
        x = layer.input_proj(torch.cat((layer.hidden_layernorm(before), embeddings), dim=1))
        z = layer.final_layernorm(layer(x[None], **_attention_inputs(config, len(x)))[0])
        return model.lm_head(z), z

    own = {f"model.mtp_layers.0.{name}": tensor for name, tensor in layer.state_dict().items()}
    classes = {"AutoConfig": "configuration_mimo.MiMoConfig"}
    classes["AutoModelForCausalLM"] = "modeling_mimo.MiMoForCausalLM"
    stored |= {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "auto_map": classes}
    tensors = load_file(target / "model.safetensors") | own
    write_head(target, stored | {"num_nextn_predict_layers": 1}, tensors)
    return Head(target, "mtp", _shifted_reference(lambda tokens: states(tokens)[-1], step))


def table_head(path, target, logits_table):
    """Writes an EAGLE head for a table model, whose logits after token `i` are the table's."""
    config = json.loads((target / "config.json").read_text())
    stored = load_file(target / "model.safetensors")
    rows, width = stored["model.embed_tokens.weight"].shape
    table = torch.as_tensor(logits_table, dtype=torch.float32).clamp(min=LOG_ZERO)
    tensors = {name: value for name, value in stored.items() if ".layers.0." in name}
    tensors["fc.weight"] = torch.eye(width, 2 * width)
    tensors["lm_head.weight"] = nn.functional.pad(table.expand(rows, rows).T, (0, width - rows))
    return write_head(path, config, {name: value.contiguous() for name, value in tensors.items()})


def _block_head(kind, folder):
    from support import block_heads  # It builds on this module.

    return getattr(block_heads, kind)(folder)


HEADS = {"eagle3": eagle3, "eagle1": eagle1, "mimo": mimo}
HEADS |= {kind: partial(_block_head, kind) for kind in ("dflash", "dspark")}


def head_executor(head, *, draft_len=3, max_num_tokens=512, **options):
    target = load_engine(head.target, device="cpu", **options)
    engine, sampler = load_engine(head.draft, draft_for=target, quantization=None), make_sampler()
    drafter = ModelDrafter(engine, sampler, draft_len)
    return PyExecutor(target, sampler, drafter, max_num_tokens=max_num_tokens)


def assert_drafts_follow(reference, executor, requests, *, every=1, between_steps=None):
    """Runs requests, compares the logits of their chains of drafts, and counts those compared."""
    for request in requests:
        executor.add_request(request)
    count = 0
    while executor.has_requests:
        before = {request: list(request.tokens) for request in requests}
        for request in executor.step():
            if request.py_draft_logits is None or (count := count + 1) % every:
                continue
            drafts = request.py_draft_tokens
            for depth, row in enumerate(request.py_draft_logits):
                expected = reference(before[request], drafts[:depth])
                torch.testing.assert_close(row, expected, atol=1e-4, rtol=0)
        if between_steps:
            between_steps()
    return count // every
