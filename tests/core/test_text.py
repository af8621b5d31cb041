import random

import pytest
from tokenizers import Tokenizer, decoders, models

from specstep import LlmRequest, SamplingParams
from specstep.core.text import Detokenizer


class Pieces:
    """A byte-level tokenizer that counts the tokens it is given. An empty piece is special."""

    def __init__(self, extra=()):
        self.pieces = [bytes([byte]) for byte in range(256)] + list(extra)
        self.decoded = 0

    def decode(self, tokens, skip_special_tokens=False):
        self.decoded += len(tokens)
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")


def streamed(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_split_characters_come_out_once_and_whole():
    text = "ok 猫x🙂é"
    assert [piece for piece in streamed(Pieces(), text.encode()) if piece] == list(text)


def test_any_bytes_stream_to_the_same_text_as_one_decoding():
    tokenizer = Pieces([b"", b"a\xe7", b"\x8c\xab\xe7", b"\x99\x82 ", b"\xef\xbf\xbd", b"\xf0\x9f"])
    choices = [*range(256, 262), 0x80, 0x80, 0x8C, 0xAB, 0xE7, 0xF0, 0x9F, 0x99, 0x82, 0xFF]
    rng = random.Random(0)
    for trial in range(1500):
        tokens = rng.choices(choices + [ord("x")] * (trial % 3), k=60)
        assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens)


@pytest.mark.parametrize("token", [0x80, 0xF0, 256, ord("a")])
def test_a_long_run_of_one_token_costs_linear_time_and_does_not_stall(token):
    tokenizer = Pieces([b""])
    pieces = streamed(tokenizer, [token] * 2000)
    assert tokenizer.decoded < 25 * 2000
    assert len(pieces[-1]) <= 20
    assert "".join(pieces) == tokenizer.decode([token] * 2000)


def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_byte_characters():
    names = ["<s>", "▁a", "▁", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokens = [1, 0, 1, 2, 2, *(byte + 4 for byte in ("猫🙂" * 9).encode()), 3, 1]
    assert "".join(streamed(tokenizer, tokens, context=[3])) == " a a  " + "猫🙂" * 9 + "b a"


def request_after(text, tokenizer=None, **options):
    request = LlmRequest(0, [0], SamplingParams(**options), tokenizer=tokenizer or Pieces())
    request.add_step(list(text), max_seq_len=100)
    return request


def test_text_that_might_begin_a_stop_string_is_held_until_it_cannot():
    assert request_after(b"xaab", stop="abc").text == "xa"
    assert request_after(b"xaabd", stop="abc").text == "xaabd"
    assert request_after(b"xaab", stop="abc", max_tokens=4).text == "xaab"


def test_the_earliest_stop_string_within_a_token_wins():
    request = request_after([256, 256], Pieces([b"one two"]), stop=["two", "e t"])
    assert (request.text, request.stop_reason, request.output_token_ids) == ("on", "e t", [256])


def test_a_stop_string_is_found_before_an_unfinished_character():
    request = request_after([256, 0x8C], Pieces([b"ab\xe7"]), stop="b")
    assert (request.text, request.output_token_ids) == ("a", [256])


def test_stop_strings_wait_for_min_tokens():
    assert request_after(b"a.b.c.", stop=[".", ".bx"], min_tokens=2).text == "a.b"
