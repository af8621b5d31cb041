"""The models that suites make for themselves."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from specstep.models.architecture import Architecture
from specstep.models.weights import RandomWeights


def write_misleading(draft: str, folder: Path, **options: Any) -> None:
    """Copies a model with its logits rotated: as sure and as costly, but about other tokens."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(draft, dtype="auto", **options)
    head = model.get_output_embeddings()
    for name, values in list(head.named_parameters()):
        setattr(head, name, torch.nn.Parameter(values.roll(len(values) // 2, dims=0)))
    model.config.tie_word_embeddings = False
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(draft, **options).save_pretrained(folder)


def write_random_head(target: dict[str, Any], folder: Path) -> None:
    """Writes an EAGLE-3 head of one target's layer, with a quarter of its tokens or 32,000."""
    model = Architecture.from_config(target)
    width, inner, rows = model.hidden_size, model.mlp_size, min(model.vocab_rows // 4, 32000)
    queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    layer = {"self_attn.q_proj": (queries, 2 * width), "self_attn.o_proj": (width, queries)}
    layer |= {f"self_attn.{name}_proj": (keys, 2 * width) for name in "kv"}
    layer |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    shapes: dict[str, Any] = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"midlayer.mlp.down_proj": (width, inner), "fc": (width, 3 * width), "norm": (width,)}
    norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    shapes |= {"lm_head": (rows, width)} | {f"midlayer.{name}": (width,) for name in norms}
    draw = RandomWeights(torch.device("cpu"), torch.bfloat16, 0).read
    tensors = {f"{name}.weight": draw(f"{name}.weight", shape) for name, shape in shapes.items()}
    save_file(tensors | {"d2t": 3 * torch.arange(rows)}, folder / "model.safetensors")
    depth = len(model.windows)
    own: dict[str, Any] = {"num_hidden_layers": 1, "layer_types": None, "draft_vocab_size": rows}
    own["eagle_aux_hidden_state_layer_ids"] = [min(2, depth), depth // 2, max(depth - 3, 0)]
    (folder / "config.json").write_text(json.dumps(target | own))


def write_tiny_pair(folder: Path) -> tuple[Path, Path]:
    """Writes a random Llama over bytes, and a noisy copy of it to draft with."""
    tokenizer = byte_tokenizer()
    shape: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "initializer_range": 0.2}
    shape |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    paths = folder / "target", folder / "draft"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
        for path in paths:
            llama.save_pretrained(path)
            tokenizer.save_pretrained(path)
            for weight in llama.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.005)
    return paths


def byte_tokenizer() -> Any:
    """Returns a tokenizer with a token for each byte, then an EOS, and a chat template."""
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return tokenizer


def random_hybrid(shape: dict[str, Any]) -> Any:
    """Returns a bfloat16 Nemotron-H with random weights."""
    with torch.device("meta"):
        model: Any = transformers.NemotronHForCausalLM(transformers.NemotronHConfig(**shape))
    model = model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    noise = torch.randn(2**20 + 1, generator=torch.Generator().manual_seed(0)).bfloat16()
    for weight in model.parameters():
        # Drawing every weight would take longer than the benchmark.
        values = noise.repeat(-(-weight.numel() // len(noise)))[: weight.numel()].view_as(weight)
        weight.copy_(values * weight.shape[-1] ** -0.5 + (weight.dim() == 1))
    return model
