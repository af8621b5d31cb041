import io
import json
import string
from pathlib import Path

import pytest

from specstep import SamplingParams
from specstep.apps.files.input_file import read_input
from specstep.apps.files.line_options import params_from_json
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


def read(text, name="-", input_format="auto"):
    return read_input(Path(name), input_format, data=text.encode())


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


@pytest.mark.parametrize("how", ["redirected", "piped", "piped in part", "linked"])
def test_the_prompts_are_never_overwritten(generate, files, monkeypatch, how):
    source, output, _ = files
    prompts = source.read_bytes()
    output.hardlink_to(source)
    piped = io.BytesIO(prompts[:4] if how == "piped in part" else prompts)
    with source.open() as redirected:
        # Another program has read the first line, as `read` in a shell does.
        redirected.buffer.readline()
        stdin = redirected if how == "redirected" else io.TextIOWrapper(piped)
        monkeypatch.setattr("sys.stdin", stdin)
        name = source if how == "linked" else "-"
        run = generate("--input", name, "--output", output, "--overwrite")
    assert run.status and "--output is the input file" in run.err
    assert source.read_bytes() == prompts


def test_piped_prompts_may_replace_other_results(generate, files, monkeypatch):
    source, output, _ = files
    output.write_text("old")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(source.read_bytes())))
    run = generate("--input", "-", "--output", output, "--overwrite")
    assert answers(output) == ANSWERS and "9 of them cut by a limit" in run.err


def test_a_raw_prompt_keeps_its_spaces(pair, tmp_path):
    (tmp_path / "in.txt").write_bytes(b"    if x: \r\n \t\r\n")
    common = ["generate", "--model", pair.target, "--max-tokens", 1, "--prompt-logprobs", 0]
    common += ["--input", tmp_path / "in.txt"]
    [raw], [chat] = (json_lines(specstep(*common, flag).out) for flag in ("--no-chat", "--chat"))
    assert bytes(int(*entry) for entry in raw["prompt_logprobs"][1:]) == b"   if x: "
    assert "10, 105, 102, 32, 120, 58, 256" in str([int(*e) for e in chat["prompt_logprobs"][1:]])


def test_a_line_may_spell_its_options_as_for_the_server(pair, tmp_path):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    options = [
        {"max_completion_tokens": 2, "logprobs": True, "top_logprobs": 3, "ignore_eos": True},
        {"guided_choice": ["yes"], "tools": [], "tool_choice": "auto", "cache_salt": "mine"},
        {"guided_regex": "no", "response_format": {"type": "text"}},
        {"response_format": schema},
        {"structured_outputs": {"regex": "z"}, "prediction": {"type": "content", "content": "z"}},
        {"response_format": {"type": "json_object"}, "max_tokens": 1},
    ]
    lines = (json.dumps({"prompt": "a", **each}) for each in options)
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    run = specstep("generate", "--model", pair.target, "--input", tmp_path / "in.jsonl")
    first, *others = sorted(json_lines(run.out), key=lambda record: record["line"])
    assert run.status == 0 and "metadata" not in first
    assert [len(position) for position in first["logprobs"]] == [3, 3]
    assert [record["text"].strip() for record in others] == ["yes", "no", "7", "z", "{"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "'tools' is not supported"),
        ({"tool_choice": "required"}, "'tool_choice' is not supported"),
        ({"best_of": 3}, "'best_of' is not supported"),
        ({"guided_grammar": "root ::= x"}, "'guided_grammar' is not supported"),
        ({"max_new_tokens": 3}, "use 'max_tokens'"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"response_format": "markdown"}, "response_format must be"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one of"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(fields, cause):
    [line] = read(json.dumps({"prompt": "a", **fields}))
    with pytest.raises(ValueError, match=cause):
        params_from_json(SamplingParams(), line.options)


def test_data_is_not_taken_for_a_misspelt_option():
    names = (
        "input_tokens output_tokens completion_tokens prompt_tokens in_tokens n_tokens mean_tokens "
        "max_tokens_used max_turns speed need seen step shop spot top topic top_n top_1 "
        "stop_reason temperature_c temperature2 predictions response frequency min no nn model"
    )
    data = dict.fromkeys(names.split(), 1) | {"logprob": -1.5, "temperatures": [20, 21]}
    [line] = read(json.dumps({"prompt": "a", **data}))
    assert (line.error, line.options, line.metadata) == (None, {}, data)


@pytest.mark.parametrize("value", [21.5, 0.7, "mild"])
def test_a_capitalised_column_is_data_and_is_pointed_out_once(value):
    with pytest.warns(UserWarning, match="'Temperature' is kept as data") as caught:
        lines = read((json.dumps({"prompt": "a", "Temperature": value}) + "\n") * 2)
    assert len(caught) == 1
    assert [(e.error, e.options, e.metadata) for e in lines] == [
        (None, {}, {"Temperature": value})
    ] * 2


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *[(name, "temperature") for name in ("temprature", "tempreture", "temperature ")],
        *[(name, "max_tokens") for name in ("max_token", "maxTokens", "max-tokens", "max_tokesn")],
        *[(name, "top_p") for name in ("topp", "top-p", "tpo_p")],
        *[(name, "seed") for name in ("sed", "seeed")],
        ("stpo", "stop"),
        ("repetition_penality", "repetition_penalty"),
        ("max_completion_token", "max_completion_tokens"),
        ("logprob", "logprobs"),
    ],
)
def test_a_misspelt_option_fails_its_line(name, meant):
    [line] = read(json.dumps({"prompt": "a", name: "x" if meant == "stop" else 1}))
    assert f"did you mean {meant!r}" in line.error


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "Why?,1\nHow?,2\n", "CSV or TSV"),
        ("a.TSV", "Why?\t1\n", "CSV or TSV"),
        ("a.txt", 'My prompts\n\n"Row id";"Question"\n1;Why?\n', "CSV or TSV"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns called 'prompt'"),
        ("a.csv", "id,prompt\n,\n", "has no prompts"),
        ("a.csv", "", "has no prompts"),
        ("a.xlsx", "PK\3\4\x14\0\6\0\nabc", "binary"),
        ("-", '[\n{"prompt": "a"},\n{"prompt": "b"},\n]', "line 3: a trailing comma at column 16"),
        ("-", '[\r {\r  "prompt": "a",\r }\r]', "line 3: a trailing comma"),
        ("-", '["a", "b",]', "line 1: a trailing comma"),
        ("-", '[\n{"prompt": "a"}\n{"prompt": "b"}\n]', "line 3: Expecting ','"),
        ("-", '[\n{"prompt": "a"},\n{"prom', "line 3: Unterminated string"),
        ("-", '{\n"prompt": "a"\n}\n{\n"prompt": "b"\n}', "line 4: more follows"),
    ],
)
def test_a_file_that_is_not_prompts_gives_one_error(name, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text, name)


@pytest.mark.parametrize(
    "text",
    [
        "Given a topic, prompt, and answer, write a grade\nWhy?",
        "red,green\nblue,yellow",
        '["a", "b"] is a list. Sort it\n[INST] Why? [/INST]',
    ],
)
def test_text_that_only_resembles_another_format_is_text(text):
    assert [line.fields["prompt"] for line in read(text)] == text.splitlines()


def test_the_format_can_be_named_and_a_lines_own_fault_stays_its_own():
    assert len(read("id,prompt\n1,Why?", "a.csv", "text")) == 2
    assert [line.fields for line in read('[\n "a",\n "b"\n]')] == [{"prompt": p} for p in "ab"]
    lines = read('["a"]\n{"prompt": "a"},\n{"custom_id": "1", "body": {}}\n{"prompt": "b"}')
    causes = ["JSON object", "trailing comma", "batch format", "None"]
    assert all(cause in str(line.error) for cause, line in zip(causes, lines, strict=True))


@pytest.mark.parametrize("start", ['"prompt": "a"', '"custom_id": "%d", "url": "/", "body": {}'])
def test_a_line_too_deep_to_write_again_fails_alone(start):
    depths = [90, *range(800, 1001)]
    text = "\n".join(f'{{{start.replace("%d", str(n))}, "x": {"[" * n}{"]" * n}}}' for n in depths)
    first, *others = read(text)
    assert first.error is None and all("nested too deeply" in line.error for line in others)


def test_a_line_cannot_ask_for_logits_in_vain():
    [line] = read('{"prompt": "a", "return_generation_logits": true}')
    assert line.options and not line.metadata
