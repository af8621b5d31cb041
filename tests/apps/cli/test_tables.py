"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import io
from pathlib import Path

import pytest

from specstep.apps.files.input_file import read_input
from support.cli import json_lines, specstep
from support.manual import run_commands

ROWS = [
    ["id", "prompt", "Größe, cm", "temperature"],
    ["007", 'Say "hé";\tthen,\n\nstop', "1,5", "0.5"],
    ["b", "Why?", "", ""],
]


def saved(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(data, name="a.csv", **options):
    return read_input(Path(name), data=data if type(data) is bytes else data.encode(), **options)


@pytest.mark.parametrize("name", ["a.csv", "-"])
@pytest.mark.parametrize(
    "data",
    [
        saved().encode("utf-8-sig"),
        saved(delimiter="\t").encode("utf-16"),
        saved(delimiter=";", quoting=csv.QUOTE_ALL),
        saved().replace("\r\n", "\n").replace("\n", "\r"),
        "sep=|\r\n" + saved(delimiter="|"),
        saved([*ROWS, [""] * 4, []]),
        saved([[*row, "", ""] for row in ROWS]),
        saved([["ID", "Prompt ", *ROWS[0][2:]], ROWS[1], ROWS[2][:2]]),
        saved(ROWS[:2]) + "\ufeff" + saved(ROWS[::2]),
    ],
    ids=[
        "mark",
        "Unicode text",
        "semicolons",
        "CR",
        "sep",
        "empty rows",
        "columns",
        "typed",
        "joined",
    ],
)
def test_a_table_as_it_is_saved_reads_like_a_clean_one(data, name):
    first, second = lines = read(data, name)
    assert first.fields == {"id": "007", "prompt": ROWS[1][1], "temperature": 0.5}
    assert first.metadata == {"Größe, cm": "1,5", "temperature": "0.5"} and first.number == 2
    assert (second.fields, second.error) == ({"id": "b", "prompt": "Why?"}, None)
    assert [line.key for line in lines] == [line.key for line in read(saved())]


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", 'prompt\nOne, two; three\n"A, ""b""\nc"\n', ["One, two; three", 'A, "b"\nc']),
        ("a.tsv", 'id\tprompt\n1\t"Hi" she said\n2\t5" long\n', ['"Hi" she said', '5" long']),
        ("a.csv", 'id, prompt\n1, "One, two"\n', ["One, two"]),
        ("a.csv", "id,prompt\n1,  if x:\n2," + "x" * 200_000, ["  if x:", "x" * 200_000]),
    ],
    ids=["one column", "unquoted TSV", "spaces after commas", "indented and long"],
)
def test_a_prompt_comes_through_whole(name, text, prompts):
    assert [line.fields["prompt"] for line in read(text, name)] == prompts


def test_rows_above_the_header_are_pointed_out():
    with pytest.warns(UserWarning, match="skipped: 1"):
        [line] = read("My prompts;\n;\nid;prompt\n1;Why?\n")
    assert (line.number, line.fields["prompt"]) == (4, "Why?")


def test_a_bad_row_fails_alone():
    text = (
        'id,prompt,seed\n1,"Open,\n2,"A, b",\n3,A, b, c\n4,,\n5,x,1.000\n6,x,1E+15\n7,café,\n8,ok,'
    )
    lines = read(text.encode("cp1252"))
    causes = ["quote", "None", "4 cells", "empty", "'1.000'", "'1E+15'", "--encoding", "None"]
    assert all(cause in str(line.error) for cause, line in zip(causes, lines, strict=True))
    assert [line.id for line in lines[1:6]] == list("23456")
    assert read(text.encode("cp1252"), encoding="cp1252")[6].fields["prompt"] == "café"


def test_only_an_options_exact_name_makes_a_column_an_option():
    header = "prompt;top_p;max_tokens;ignore_eos;stop;bad_words;Temperature;max tokens;tools"
    with pytest.warns(UserWarning, match="is kept as data") as caught:
        [line] = read(f'{header}\na;0,9;12.0;TRUE;1;"[""x""]";21;3;saw')
    options = {"top_p": 0.9, "max_tokens": 12, "ignore_eos": True, "stop": "1", "bad_words": ["x"]}
    assert (line.options, line.error, len(caught)) == (options, None, 3)
    assert list(line.metadata) == header.split(";")[1:]


def test_the_manuals_table_runs_and_resumes_once_it_is_saved_another_way(
    pair, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run_commands("docs/files.md", "Tables", pair.target, pair.draft)
    source, output = Path("reviews.csv"), Path("results.jsonl")
    records = json_lines(output.read_text())
    assert {r["id"]: r["metadata"]["shop"] for r in records} == {"r1": "Leeds", "r2": "York"}
    assert all(len(r["token_ids"]) <= int(r["metadata"]["max_tokens"]) for r in records)

    rows = [row[::-1] for row in csv.reader(io.StringIO(source.read_text()))]
    source.write_bytes(saved(rows, delimiter="\t").encode("utf-16"))
    flags = ("--model", pair.target, "--input", source, "--output", output, "--resume")
    assert "Resuming: 2 of 2" in specstep("generate", *flags).err
    assert json_lines(output.read_text()) == records


def test_a_damaged_row_fails_alone():
    bad, good = read("id,prompt\n1,Wh\0\0\n2,Why?\n")
    assert "NUL" in bad.error and good.error is None
    with pytest.raises(ValueError, match="binary"):
        read(b"PK\3\4\x14\0\nprompt\n")


def test_a_system_prompt_does_not_pass_for_data_in_silence():
    for text in ("prompt,System Prompt\nWhy?,Be brief.", '{"prompt": "a", "system": "Be brief."}'):
        with pytest.warns(UserWarning, match="a system prompt goes in"):
            read(text, "-")
