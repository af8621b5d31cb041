import itertools
import math
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specstep import LLM, SamplingParams
from specstep.audit.statistics import fit_frequencies
from specstep.core.errors import ModelLoadError
from specstep.core.feed import Feed
from specstep.drafter.translated_engine import TranslatedEngine
from specstep.drafter.vocabulary import TextTranslation, Vocabulary
from specstep.models.loaded_model import open_model
from specstep.pairing import find_translation
from support.checkpoints import EOS, START, START_ID, table_checkpoint, tiny_checkpoint
from support.families import BYTE_TOKENS, save_model, tiny_model
from support.recorded_runs import Recorded, engine_for, run_staggered, staggered_requests

LETTERS = list("abcdefghij")
WORDS = [*reversed(BYTE_TOKENS[:256]), "the", "猫", "ing", EOS]


def cycle(path, tokens, rows):
    """Goes through the alphabet, but for a padding row that has the top logit."""
    table = torch.zeros(rows, rows)
    table[:, len(tokens) :] = 9
    for place, letter in enumerate(LETTERS):
        table[tokens.index(letter), tokens.index(LETTERS[(place + 1) % 10])] = 5
    return table_checkpoint(path, table, tokens=tokens)


def alphabet(target, draft, **options):
    with LLM(target, draft=draft, **{"draft_len": 3} | options) as llm:
        [result] = llm.generate([[0]], SamplingParams(max_tokens=21))
        [sampled] = llm.generate([[0]], SamplingParams(max_tokens=40, temperature=2, seed=1))
    assert result.outputs[0].token_ids == [(1 + i) % 10 for i in range(21)]
    assert max(sampled.outputs[0].token_ids) <= 9
    return result.speculation


@pytest.mark.parametrize("rows", [(12, 16), (16, 12)])
@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_padding_rows_are_never_emitted(tmp_path, rows, backend):
    pair = [cycle(tmp_path / str(count), LETTERS, count) for count in rows]
    assert alphabet(*pair, backend=backend).acceptance_rate == 1


@pytest.mark.parametrize(
    "tokens", [list("adcbefghij"), [*LETTERS, "<think>"]], ids=["swapped", "extended"]
)
def test_a_draft_with_other_ids_for_the_same_tokens_is_mapped(tmp_path, tokens):
    target, draft = cycle(tmp_path / "t", LETTERS, 10), cycle(tmp_path / "d", tokens, len(tokens))
    assert alphabet(target, draft).acceptance_rate == 1


@pytest.mark.parametrize("rows", [8, 16])
def test_a_draft_without_a_tokenizer_is_taken_to_share_the_targets_ids(tmp_path, rows):
    draft = table_checkpoint(tmp_path / "d", 5 * torch.eye(rows).roll(1, dims=1))
    (draft / "tokenizer.json").unlink()
    assert alphabet(cycle(tmp_path / "t", LETTERS, 10), draft).acceptance_rate > 0.5


def test_tokenizers_with_nothing_in_common_are_refused(tmp_path):
    draft = table_checkpoint(tmp_path / "d", torch.zeros(3), tokens=list("xyz"))
    with pytest.raises(ModelLoadError, match=r"^the draft .* have no text in common$"):
        LLM(cycle(tmp_path / "t", LETTERS, 10), draft=draft)


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
def test_output_follows_the_target_across_tokenizers(tmp_path, verification):
    p = torch.tensor([[0.1, 0.6, 0.3], [0.5, 0.2, 0.3], [0.3, 0.1, 0.6]])
    target = table_checkpoint(tmp_path / "t", p.log(), tokens=["a", "b", "ab"])
    draft = table_checkpoint(tmp_path / "d", torch.randn(4, 4), tokens=["ba", "b", "x", "a"])
    draws = 2000
    options = {"verification": verification, "random_seed": 0, "max_batch_size": 500}
    with LLM(target, draft=draft, draft_len=2, **options) as llm:
        [result] = llm.generate([[0]], SamplingParams(temperature=1, max_tokens=4, n=draws))
    assert 0.1 < result.speculation.acceptance_rate < 0.9

    # Each pair of neighbours, at each place: the first token is never a draft.
    counts = Counter(
        (place, *output.token_ids[place : place + 2])
        for output in result.outputs
        for place in range(3)
    )
    probs = {
        (place, a, b): float(p.matrix_power(place + 1)[0, a] * p[a, b])
        for place, a, b in itertools.product(range(3), repeat=3)
    }
    assert math.isclose(sum(probs.values()), 3, rel_tol=1e-5)
    assert fit_frequencies(counts, probs, draws, 1e-3).passed


def translated(tmp_path, family):
    """A byte-level target, and a draft with other ids and some longer tokens."""
    target = tiny_checkpoint(tmp_path / "target")
    model = tiny_model(family, vocab_size=len(WORDS))
    draft = save_model(model, tmp_path / "draft", WORDS)
    inner = Recorded(engine_for(draft))
    engine = TranslatedEngine(inner, find_translation(open_model(target), open_model(draft)))
    return target, model, inner, engine


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_the_draft_reads_the_same_text_in_its_own_tokens(tmp_path, family):
    _, model, inner, engine = translated(tmp_path, family)
    tokens = [*b"the cat", START_ID, *" 猫 sing🙂".encode(), 256]
    for length in range(1, len(tokens) + 1):
        engine.forward([Feed(0, tokens, length)])
        read = [WORDS[token] for token in inner.seen[-1][0]]
        spelled = [token if isinstance(token, bytes) else token.encode() for token in read]
        text = [BYTE_TOKENS[token] for token in tokens[:length] if token != START_ID]
        assert b"".join(spelled) == b"".join(EOS.encode() if t == EOS else t for t in text)
        for drafts in (b"i", b"in", b"ing", b"ing "):
            engine.forward([Feed(0, tokens, length, list(drafts))])
        engine.truncate(0, length)
    assert [token for token in read if isinstance(token, str)] == ["the", "猫", "ing", EOS]
    inner.assert_matches(model)


@pytest.mark.parametrize("text", ["the thing ", "猫", "\udc80"], ids=["words", "no spaces", "junk"])
def test_a_tokens_cost_does_not_grow_with_the_text(tmp_path, monkeypatch, text):
    _, _, inner, engine = translated(tmp_path, "mamba2")
    sizes, encode = [], Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda s, d: sizes.append(len(d)) or encode(s, d))
    tokens = list((text * 500).encode(errors="surrogateescape"))
    engine.forward([Feed(0, tokens, 400)])
    sizes.clear()
    inner.rows_fed = 0
    for length in range(401, 441):
        engine.forward([Feed(0, tokens, length)])
    assert sum(sizes) <= 40 * 20
    assert inner.rows_fed <= 40 * 2


def test_a_translated_draft_keeps_step_in_a_staggered_batch(tmp_path):
    target, model, inner, engine = translated(tmp_path, "mamba2")
    run_staggered(engine_for(target), engine, staggered_requests())
    inner.assert_matches(model)
    assert inner.engine.cache_usage == 0


def test_sentencepiece_spaces_and_byte_fallbacks_are_translated(tmp_path):
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocab = {name: token for token, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", add_bos_token=True
    )
    pieces = Vocabulary(tokenizer, len(names))
    plain = Vocabulary(AutoTokenizer.from_pretrained(tiny_checkpoint(tmp_path)), 258)

    into = TextTranslation(plain, pieces)
    assert into.opening == [0]
    assert [names[t] for t in into.to_draft(b"bab a\xe7")] == ["b", "ab", "▁a", "<0xE7>"]
    assert [into.to_target[vocab[name]] for name in ("▁a", "ab", "<0xE7>")] == [*b" a\xe7"]
    back = TextTranslation(pieces, plain)
    assert back.to_draft([vocab[name] for name in ("<s>", "▁a", "<0xE7>")]) == [*b" a\xe7"]
    assert back.to_target[ord("a")] == vocab["a"]
    assert plain.spellings[START_ID] == START.encode()


@pytest.mark.parametrize("draft_len", [4, "auto"])
@pytest.mark.parametrize("tokens", [BYTE_TOKENS, WORDS], ids=["same", "translated"])
def test_a_draft_with_a_shorter_context_stops_drafting(tmp_path, tokens, draft_len):
    target = tiny_checkpoint(tmp_path / "t")
    model = tiny_model("gpt2", vocab_size=len(tokens), max_position_embeddings=16)
    draft = save_model(model, tmp_path / "d", tokens)
    params = SamplingParams(
        max_tokens=30, ignore_eos=True, draft_len=4 if draft_len == "auto" else None
    )
    with LLM(target, draft=draft, draft_len=draft_len) as llm:
        short, long = llm.generate(["abc", "x" * 40], params)
        plain = llm.generate(
            ["abc", "x" * 40], SamplingParams(max_tokens=30, ignore_eos=True, draft_len=0)
        )
    assert [r.outputs[0].token_ids for r in (short, long)] == [
        r.outputs[0].token_ids for r in plain
    ]
    assert short.speculation.drafted > 0 == long.speculation.drafted
    assert set(short.outputs[0].token_sources[20:]) == {"plain"}
