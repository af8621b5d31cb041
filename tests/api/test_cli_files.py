import json
import string

import pytest

from specstep.cli.input_file import read_input
from specstep.cli.output_file import OutputFile
from support.checkpoints import table_checkpoint
from support.cli import json_lines, specstep
from support.engines import counting_table

CLEAN = '{"id": "x", "prompt": "é\u2028a"}\n{"prompt": "k", "max_tokens": 2}\n'
RECORDS = [{"id": "x", "prompt": "é\u2028a"}, {"prompt": "k", "max_tokens": 2}]


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    model = table_checkpoint(tmp_path_factory.mktemp("alphabet"), counting_table(26))
    common = ["generate", "--model", model, "--no-chat", "--max-tokens", 3, "--max-batch-size", 2]
    return lambda *arguments: specstep(*common, *arguments)


@pytest.fixture
def files(tmp_path):
    source, output = tmp_path / "prompts.txt", tmp_path / "results.jsonl"
    source.write_text("\n".join("abcdefgaa"))
    return source, output, ["--input", source, "--output", output]


def answers(output):
    return sorted((record["id"], record["text"]) for record in json_lines(output.read_text()))


ANSWERS = [
    (number, string.ascii_lowercase[start + 1 : start + 4])
    for number, start in enumerate([0, 1, 2, 3, 4, 5, 6, 0, 0], 1)
]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "  \n\n \t\n").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.rstrip().encode(),
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    path = tmp_path / "prompts"
    path.write_bytes(data)
    assert [(line.fields, line.error) for line in read_input(path)] == [(r, None) for r in RECORDS]


def test_a_named_encoding_may_have_a_byte_order_mark(tmp_path):
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps(RECORDS, indent=2), encoding="utf-8-sig")
    assert [line.fields for line in read_input(path, encoding="utf-8")] == RECORDS


def test_a_data_sets_own_columns_are_kept_as_valid_json(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"messages": [], "prompt_id": 7, "num_tokens": 3, "x": 1e999}\n{"promt": "a"}')
    first, second = read_input(path)
    assert (first.error, first.metadata) == (None, {"prompt_id": 7, "num_tokens": 3, "x": "1e999"})
    assert "did you mean 'prompt'" in second.error


def test_another_encoding_is_named_rather_than_guessed(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes("plain\ncafé\n".encode("cp1252"))
    first, second = read_input(path)
    assert first.error is None and "--encoding" in second.error
    assert read_input(path, encoding="cp1252")[1].fields == {"prompt": "café"}


def test_a_bad_line_is_reported_by_number_and_the_rest_go_on(generate, tmp_path):
    lines = [
        '{"id": "first", "prompt": "a", "task": "recite"}',
        '{"prompt": "a"',
        '{"prompt": "a", "temprature": 1}',
        '{"prompt": "a", "top_p": 9}',
        '{"prompt": ""}',
        '{"messages": [{"role": "user"}]}',
        '{"question": "a"}',
        "[" * 100_000,
        '{"prompt": [4], "max_tokens": 1.0, "top_k": NaN, "logit_bias": {"9": 99}}',
        '{"messages": [{"role": "user", "content": "a"}], "n": 2}',
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    run = generate("--input", tmp_path / "in.jsonl")
    records = {record["line"]: record for record in json_lines(run.out)}
    assert run.status == 1
    assert [records[1][key] for key in ("id", "text", "metadata")] == [
        "first",
        "bcd",
        {"task": "recite"},
    ]
    causes = ["JSON", "'temperature'", "top_p", "empty", "content", '"prompt"', "nested"]
    for number, cause in enumerate(causes, 2):
        assert records[number]["error"].startswith(f"line {number}: ")
        assert cause in records[number]["error"]
    assert records[9]["text"] == "j" and len(records[10]["outputs"]) == 2


def test_lines_take_the_servers_json_forms(generate, tmp_path):
    lines = [
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
        {"messages": [{"role": "user", "content": "a"}]},
        {"prompt": "a", "logit_bias": {"9" * 5000: 1}},
        {"prompt": "a", "guided_decoding": {"grammar": "a"}},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    records = json_lines(generate("--input", tmp_path / "in.jsonl").out)
    parts, string, bias, guide = sorted(records, key=lambda record: record["line"])
    assert parts["token_ids"] == string["token_ids"] != []
    assert "each key of logit_bias must be a token id" in bias["error"]
    assert len(bias["error"]) < 200
    assert "guided_decoding has no field 'grammar'" in guide["error"]


def test_an_existing_output_is_replaced_only_when_asked(generate, files):
    source, output, flags = files
    output.write_text("precious")
    for extra in ([], ["--resume"], ["--overwrite", "--draft", "/no/such/model"]):
        assert generate(*flags, *extra).status
        assert output.read_text() == "precious"
    assert generate("--input", source, "--output", source, "--overwrite").status
    assert generate(*flags, "--overwrite").status == 0
    assert answers(output) == ANSWERS


def test_a_run_cut_off_at_any_point_resumes_with_nothing_lost_or_doubled(generate, files):
    _, output, flags = files
    generate(*flags)
    whole = output.read_bytes()
    line_end = whole.index(b"\n")
    for size in (0, 4, line_end, line_end + 1, len(whole) // 2, len(whole) - 9, len(whole)):
        output.write_bytes(whole[:size])
        assert generate(*flags, "--resume").status == 0
        assert answers(output) == ANSWERS


def test_resuming_runs_a_mended_line_and_refuses_another_input(generate, files):
    source, output, flags = files
    source.write_text('{"prompt": "a"}\n{"prompt": 3}\n')
    assert generate(*flags).status == 1
    source.write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    assert generate(*flags, "--resume").status == 0
    source.write_text('{"prompt": "z"}\n')
    assert "no longer has" in generate(*flags, "--resume").err
    assert answers(output) == ANSWERS[:2]


def test_two_runs_cannot_share_an_output(generate, files):
    _, output, flags = files
    first = OutputFile(output, (), resume=False, overwrite=False)
    assert "another run" in generate(*flags, "--resume").err
    first.close()
