"""Tables are told from text, and options from data."""

from pathlib import Path

import pytest

from specstep import SamplingParams
from specstep.apps.files.input_file import read_input
from specstep.apps.files.line_options import params_from_json
from support.cli import json_lines, specstep


def read(text):
    return read_input(Path("-"), data=text.encode())


@pytest.mark.parametrize(
    "text",
    ["name,content\nA,hello\nB,bye", "prompt_id,prompt_text\n1,Hi", "review\tlabel\nGood\t1"],
)
def test_a_table_is_known_by_the_words_in_its_columns_names(text):
    with pytest.raises(ValueError, match="is a table"):
        read(text)


@pytest.mark.parametrize("first", ["def f(a,text,b):", "Sort these: name,id,age", "Hello, world"])
def test_text_with_commas_is_no_table(first):
    assert len(read(f"{first}\nOne or two\nThree, if four")) == 3


@pytest.mark.parametrize(
    "field",
    ['"max_length": 5', '"parameters": {"max_new_tokens": 2}', '"grammar": "root ::= [a-z]"'],
)
def test_other_programs_options_are_refused(field):
    [line] = read(f'{{"prompt": "a", {field}}}')
    with pytest.raises(ValueError, match="is not supported"):
        params_from_json(SamplingParams(), line.options)


def test_data_under_an_options_name_is_kept():
    [line] = read('{"prompt": "a", "N": 3, "prediction": 3, "options": {"A": 1}, "grammar": "ok"}')
    assert not (line.error or line.options) and len(line.metadata) == 4


def test_a_seed_of_minus_one_is_no_seed(pair, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text('{"prompt": "a", "seed": -1, "temperature": 2, "max_tokens": 30}\n' * 3)
    run = specstep("generate", "--model", pair.target, "--input", path, "--random-seed", 0)
    assert len({record["text"] for record in json_lines(run.out)}) == 3


def test_a_power_cut_that_leaves_no_whole_record_is_resumed(pair, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("a\n")
    command = ["generate", "--model", pair.target, "--input", source, "--output", output]
    command += ["--max-tokens", 150, "--ignore-eos", "--logprobs", 2]
    specstep(*command)
    whole = output.read_bytes()
    output.write_bytes(whole[:4096] + bytes(4096) + whole[8192:12288])
    assert len(whole) > 12288 and specstep(*command, "--resume").status == 0
    assert json_lines(output.read_text())[0]["text"] == json_lines(whole.decode())[0]["text"]
