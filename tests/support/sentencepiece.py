"""A tokenizer of Llama 2's and Mistral's kind: `▁` for a space, byte fallback and a BOS."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from support.checkpoints import tiny_checkpoint

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
MERGES = [("▁", "n"), ("▁n", "o"), ("n", "o"), ("▁", "a"), ("▁", "b"), ("a", "b"), ("▁", "▁")]
NAMES = [
    *SPECIALS,
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *'▁abnoé,{}":1',
    *map("".join, MERGES),
]
IDS = {name: token for token, name in enumerate(NAMES)}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)


def sentencepiece_tokenizer(legacy=False):
    """`legacy` is Llama 2's first form, which adds a space after every special token too."""
    backend = Tokenizer(models.BPE(IDS, MERGES, unk_token="<unk>", byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
        clean_up_tokenization_spaces=False,
    )


def sentencepiece_checkpoint(path, legacy=False):
    tiny_checkpoint(path, vocab_size=len(NAMES), bos_token_id=1, eos_token_id=2)
    sentencepiece_tokenizer(legacy).save_pretrained(path)
    return path


def says(*names):
    """A processor under which the model says these tokens after any prompt, and then EOS."""
    tokens = iter([*(IDS[name] for name in names)])

    def processor(_, logits):
        logits[next(tokens, IDS["</s>"])] += 1000

    return processor


def spelt(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]
