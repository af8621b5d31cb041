"""Random DFlash and DSpark heads. Their reference is transformers' model of a DFlash head."""

import torch
from torch import nn
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

from support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from support.heads import DEPTH, SHAPE, WIDTH, Head, randomised, target_states, write_head

BLOCK_SIZE, RANK, WINDOW = 6, 8, 4
# As in Qwen3's heads, the mask is a row of padding that the tokenizer has no token for.
ROWS, MASK = VOCAB_SIZE + 6, VOCAB_SIZE + 1
LAYERS = SHAPE | {
    "vocab_size": ROWS,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
ALL = 10**6


def block_head(
    folder, config, *, taps, reaches, first_slot=1, ids=None, markov=None, own=False, bend=None
):
    """Writes a head with this config, and builds its reference from the other arguments alone.

    Args:
        folder: For the target and the head.
        config: What `config.json` holds.
        taps: The boundaries that it reads.
        reaches: For the sliding layer and the full one, the positions seen before and after a row.
        first_slot: The row of the first draft.
        ids: The tokens of a reduced vocabulary.
        markov: `"vanilla"` or `"gated"`.
        own: Whether it has its own embedding and output layer.
        bend: Changes the output layer's logits.
    """
    target = tiny_checkpoint(folder / "target", num_hidden_layers=DEPTH, vocab_size=ROWS)
    model, states = target_states(target)
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    settings = MuseGlimmerAssistantConfig(
        **LAYERS, **special, target_layer_ids=taps, mask_token_id=MASK
    )
    network = randomised(MuseGlimmerAssistantModel(settings)).eval()
    kept = torch.arange(ROWS) if ids is None else ids
    extra = nn.ModuleDict()
    if own:
        extra["embed_tokens"] = nn.Embedding(ROWS, WIDTH)
    if own or ids is not None:
        extra["lm_head"] = nn.Linear(WIDTH, len(kept), bias=False)
    if markov:
        extra["confidence_head"] = nn.ModuleDict({"proj": nn.Linear(WIDTH + RANK, 1)})
        extra["markov_head"] = chain = nn.ModuleDict({"markov_w1": nn.Embedding(ROWS, RANK)})
        chain["markov_w2"] = nn.Linear(RANK, len(kept), bias=False)
        if markov == "gated":
            chain["gate_proj"] = nn.Linear(WIDTH + RANK, RANK)
    randomised(extra)
    embed = getattr(extra, "embed_tokens", model.model.embed_tokens)
    lm_head = getattr(extra, "lm_head", model.lm_head)

    def reference(tokens, drafts, size=BLOCK_SIZE):
        every, positions = states(tokens[:-1]), torch.arange(len(tokens) - 1 + size)
        ahead = positions - positions[-size:, None]
        masks = {
            kind: torch.where((-before <= ahead) & (ahead <= after), 0, -torch.inf)[None, None]
            for kind, (before, after) in zip(LAYERS["layer_types"], reaches, strict=True)
        }
        block = embed(torch.tensor([[tokens[-1], *[MASK] * (size - 1)]]))
        context = torch.cat([every[tap] for tap in taps], dim=1)[None]
        state = network(block, context, masks).last_hidden_state[0, first_slot + len(drafts)]
        logits = bend(lm_head(state)) if bend else lm_head(state)
        if markov:
            vector = chain.markov_w1.weight[[*tokens, *drafts][-1]]
            if markov == "gated":
                vector = vector * chain.gate_proj(torch.cat((state, vector))).sigmoid()
            logits = logits + chain.markov_w2(vector)
        return torch.full((ROWS,), -torch.inf).index_copy(0, kept, logits)[:VOCAB_SIZE]

    tensors = extra.state_dict() | {
        name.removeprefix("encoder.").replace("output_norm_enc", "hidden_norm"): tensor
        for name, tensor in network.state_dict().items()
    }
    if ids is not None:
        tensors["d2t"] = ids - torch.arange(len(ids))
    return Head(target, write_head(folder / "head", config, tensors), reference)


def z_lab(architecture="DFlashDraftModel", nested=(), **config):
    """Gives a config in the layout of z-lab and SpecForge."""
    usual = {"architectures": [architecture], "model_type": "qwen3", "use_sliding_window": True}
    usual |= {"block_size": BLOCK_SIZE, "num_target_layers": DEPTH}
    return LAYERS | usual | {"dflash_config": {"mask_token_id": MASK, **dict(nested)}} | config


def speculators(kind, **config):
    """Gives a config in speculators' layout."""
    usual = {"speculators_model_type": kind, "block_size": BLOCK_SIZE, "mask_token_id": MASK}
    return usual | {"transformer_layer_config": LAYERS | {"model_type": "qwen3"}} | config


def dflash(folder):
    """In z-lab's layout, with the target's embedding and output layer."""
    config = z_lab(nested={"target_layer_ids": [0, 2, 5]})
    return block_head(folder, config, taps=[1, 3, 6], reaches=[(WINDOW - 1, 0), (ALL, ALL)])


def dspark(folder):
    """In speculators' layout, with a reduced vocabulary."""
    ids, reaches = torch.arange(0, 200, 2), [(WINDOW, 0), (ALL, ALL)]
    config = speculators(
        "dspark", aux_hidden_state_layer_ids=[2, 5], draft_vocab_size=len(ids), markov_rank=RANK
    )
    return block_head(
        folder, config, taps=[2, 5], reaches=reaches, first_slot=0, ids=ids, markov="vanilla"
    )
