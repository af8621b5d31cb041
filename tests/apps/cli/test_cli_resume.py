import json
import os
import resource
import shutil
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from specstep.apps.cli.output_file import OutputFile
from specstep.apps.files.input_file import read_input
from specstep.apps.files.locked_file import LockedFile
from support.checkpoints import table_checkpoint, tiny_checkpoint
from support.cli import json_lines, specstep
from support.engines import counting_table

RELEASED = Path(__file__).with_name("released")
PROMPTS = ['{"prompt": "a", "note": "猫"}', '{"prompt": "b", "n": 2}', *['{"prompt": "c"}'] * 2]
SAMPLED = ["--temperature", 1, "--seed", 1]


@pytest.fixture
def job(pair, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(PROMPTS))
    common = ["generate", "--model", pair.target, "--max-tokens", 5, "--resume"]

    def run(*flags):
        return specstep(*common, "--input", source, "--output", output, *flags)

    def records():
        found = [record | {"speculation": None} for record in json_lines(output.read_text())]
        return sorted(found, key=lambda record: record["line"])

    def keep(count):
        output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:count]))

    return SimpleNamespace(run=run, source=source, output=output, records=records, keep=keep)


def assert_refused(job, flags, cause):
    content = job.output.read_bytes()
    run = job.run(*flags)
    assert run.status == 1 and cause in run.messages[-1]
    assert job.output.read_bytes() == content


@contextmanager
def disk_full_at(size):
    """Python ignores SIGXFSZ, so a write past the limit stops short and then fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ([], ["--temperature", 0.5], "--temperature was unset and is now 0.5"),
        ([], ["--max-tokens", 6], "--max-tokens was 5 and is now 6"),
        (["--stop", "x"], [], '--stop was ["x"] and is now unset'),
        ([], ["--logit-bias", json.dumps(dict.fromkeys(range(50), 1))], "--logit-bias"),
        ([], ["--guided-decoding", '{"regex": "a"}'], "--guided-decoding"),
        ([], ["--logprobs", 0], "--logprobs was unset and is now 0"),
        ([], ["--no-chat"], "had --chat and now has --no-chat"),
        ([], ["--quantization", "int8"], "--quantization"),
        (SAMPLED, [*SAMPLED, "--seed", 0], "--seed was 1 and is now 0"),
        (SAMPLED, [*SAMPLED, "--verification", "block"], "--verification"),
        (["--top-k", 9, "--random-seed", 1], ["--top-k", 9], "--random-seed was 1"),
        (["--no-chat", "--max-seq-len", 3], ["--no-chat"], "--max-seq-len was 3"),
        (["--no-chat"], ["--no-chat", "--max-seq-len", 3], "--max-seq-len was at least 6"),
    ],
)
def test_other_flags_are_refused_by_name(job, before, after, cause):
    assert job.run(*before).status == 0
    job.keep(3)
    assert_refused(job, after, cause)
    assert job.run(*before).status == 0


def test_the_draft_counts_only_where_it_changes_a_seeded_text(job, pair):
    flags = [*SAMPLED, "--verification", "rejection", "--draft", pair.draft, "--draft-len", 2]
    job.run(*flags)
    assert_refused(job, [*flags, "--draft", pair.target], "--draft differs")
    assert_refused(job, [*flags, "--draft-len", 3], "--draft-len was 2 and is now 3")


def test_a_model_is_known_by_all_its_content_and_not_by_its_name(job, tmp_path):
    model = tiny_checkpoint(tmp_path / "model", vocab_size=2000)
    job.run("--model", model)
    moved = model.rename(tmp_path / "moved")
    assert job.run("--model", moved).status == 0

    settings = moved / "tokenizer_config.json"
    text = settings.read_text()
    settings.write_text(text.replace("assistant", "helper"))
    assert_refused(job, ["--model", moved], "chat_template differs")
    settings.write_text(text)

    tensors = load_file(moved / "model.safetensors")
    tensors["lm_head.weight"][200, 0] += 1
    save_file(tensors, tmp_path / "changed", {"format": "pt"})
    (tmp_path / "changed").replace(moved / "model.safetensors")
    assert_refused(job, ["--model", moved], "--model has other weights")
    halved = tiny_checkpoint(tmp_path / "halved", vocab_size=2000, dtype=torch.bfloat16)
    assert_refused(job, ["--model", halved], "it was 'model' and is now 'halved'")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], ["--temperature", 0, "--top-p", 0.5, "--seed", 3, "--verification", "block"]),
        ([], ["--chat", "--device", "cpu", "--max-seq-len", 99, "--logprobs-mode", "processed"]),
        (SAMPLED, ["--seed", 1, "--top-p", 1, "--random-seed", 2, "--repetition-penalty", 1]),
        (SAMPLED, [*SAMPLED, "--draft", "ngram", "--max-batch-size", 1, "--prediction", "ab"]),
        (["--stop", "x", "--stop", "y"], ["--stop", "y", "--stop", "x"]),
        (["--temperature", 2, "--random-seed", 1],) * 2,
    ],
)
def test_flags_that_change_no_answer_resume_to_the_unbroken_result(job, before, after):
    job.run(*before)
    whole = job.records()
    job.keep(1)
    assert job.run(*after).status == 0
    assert job.records() == whole


def test_a_random_seed_gives_equal_lines_their_own_answers(job):
    job.run("--temperature", 2, "--random-seed", 1)
    *_, third, fourth = job.records()
    assert third["token_ids"] != fourth["token_ids"]


def test_a_flag_that_the_answered_lines_override_may_change(job):
    job.source.write_text('{"prompt": "a", "max_tokens": 1}\n{"prompt": "b", "min_tokens": 6}')
    assert job.run().status == 1
    assert job.run("--max-tokens", 6).status == 0
    assert [len(record["token_ids"]) for record in job.records()] == [1, 6]


def test_a_raw_lines_spaces_are_part_of_it(job, tmp_path):
    flags = ["--no-chat", "--input-format", "text"]
    job.source.write_text("  a")
    job.run(*flags)
    job.source.write_text("a")
    assert_refused(job, flags, 'spaces was ["  ", ""]')


def test_a_line_that_differs_only_in_its_indent_may_come_and_go(job):
    def run(*lines):
        job.source.write_text("\n".join(lines))
        return job.run("--no-chat", "--input-format", "text", "--prompt-logprobs", 0)

    run("a", " a")
    assert "Resuming: 2 of 3" in run("  a", "a", " a").err
    resumed = job.records()
    assert [len(record["prompt_logprobs"]) for record in resumed] == [3, 1, 2]
    job.keep(2)
    assert "Resuming: 2 of 2" in run(" a", "a").err
    assert [len(record["prompt_logprobs"]) for record in job.records()] == [2, 1]
    job.output.unlink()
    run("  a", "a", " a")
    assert job.records() == resumed


def test_results_follow_their_lines_through_an_edit(job, tmp_path):
    job.run()
    job.source.write_text("\n".join(['{"prompt": "new"}', "", *reversed(PROMPTS)]))
    assert "Resuming: 4 of 5" in job.run().err
    resumed = job.records()
    job.output.unlink()
    job.run()
    assert resumed == job.records()
    assert [record["id"] for record in resumed] == [1, 3, 4, 5, 6]


def test_resuming_runs_a_mended_line_and_refuses_another_input(job):
    job.source.write_text('{"prompt": "a"}\n{"prompt": 3}\n')
    assert job.run().status == 1
    job.source.write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    assert job.run().status == 0 and len(job.records()) == 2
    job.source.write_text('{"prompt": "z"}\n')
    assert_refused(job, [], "no longer has")


def test_every_whole_record_survives_a_cut_or_an_unwritten_block(job):
    job.run()
    whole, lines, expected = job.output.read_bytes(), read_input(job.source), job.records()
    records = whole.splitlines()
    places = [*range(0, len(whole), 97), whole.index("猫".encode()) + 1, len(records[0])]
    for place in places:
        head = whole[:place]
        for damaged in (head, head + bytes(512), head + bytes(300) + whole[place + 300 :]):
            job.output.write_bytes(damaged)
            with closing(OutputFile(job.output, lines, resume=True, overwrite=False)) as output:
                output.start(lambda line, settings: None)
            assert job.output.read_bytes() == b"".join(r + b"\n" for r in records if r in damaged)
    # A block may also hold what another file left on the disk.
    job.output.write_bytes(whole[:-200] + b"\x89PNG\r\n\x1a\nab\n\xff" + records[0][:50])
    assert job.run().status == 0 and job.records() == expected


@pytest.mark.parametrize(
    ("has_results", "text"),
    [
        (True, b"my note\n"),
        (False, b'{"version": 1, "id": "my config"}'),
        (False, b"\0\0\0\x18ftypmp42"),
        (False, "notes".encode("utf-16")),
    ],
)
def test_what_no_crash_wrote_is_never_dropped(job, has_results, text):
    if has_results:
        job.run()
    with job.output.open("ab") as file:
        file.write(text)
    assert_refused(job, [], "is not a result that specstep wrote")


def test_a_full_disk_names_the_file_and_leaves_whole_records_and_no_copy(job, tmp_path):
    with disk_full_at(1000):
        run = job.run()
    assert run.status == 1 and str(job.output) in run.messages[-1]
    assert 0 < len(job.records()) < 4

    job.source.write_text("\n" + job.source.read_text())
    with disk_full_at(100):
        assert_refused(job, [], str(job.output))
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]
    assert job.run().status == 0 and len(job.records()) == 4


def test_a_rewrite_keeps_the_mode_the_link_and_the_lock(tmp_path, monkeypatch):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"a\nb\n")
    real.chmod(0o640)
    link.symlink_to(real)
    for name, content in ((".real.partial", b"x"), (".real.77", b"b\na"), (".real.1", b"mine\n")):
        (tmp_path / name).write_bytes(content)
    modes, chown = [], os.chown
    monkeypatch.setattr(os, "chown", lambda *a: (modes.append(os.stat(a[0]).st_mode), chown(*a)))
    with closing(LockedFile(link)) as file:
        file.replace(b"b\n")
        file.append(b"c\n")
        with pytest.raises(ValueError, match="another run"):
            LockedFile(real)
    assert link.is_symlink() and real.read_bytes() == b"b\nc\n"
    assert [mode & 0o777 for mode in (*modes, real.stat().st_mode)] == [0o600, 0o640]
    assert sorted(os.listdir(tmp_path)) == [".real.1", "link", "real"]


def test_two_runs_cannot_share_an_output(job):
    with closing(LockedFile(job.output)):
        assert "another run" in job.run().err


@pytest.mark.parametrize("kind", ["jsonl", "txt"])
def test_a_file_of_the_last_release_resumes(tmp_path, kind):
    """`released/results-*.jsonl` are what 3f1332b wrote for these flags."""
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    model = table_checkpoint(tmp_path / "alphabet", counting_table(26))
    source, output = folder / f"prompts.{kind}", folder / f"results-{kind}.jsonl"
    flags = ["generate", "--model", model, "--no-chat", "--max-tokens", 3, "--resume"]
    flags += ["--input", source, "--output", output]
    old = [line for line in output.read_bytes().splitlines(keepends=True) if b"error" not in line]
    with source.open("a") as file:
        file.write('"w"' if kind == "jsonl" else "w")
    run = specstep(*flags)
    assert run.status == 0 and f"{len(old)} results have no record of their settings" in run.err
    assert output.read_bytes().startswith(b"".join(old))
    added = [record["text"] for record in json_lines(output.read_text())[len(old) :]]
    assert added == (["hij", "xyz"] if kind == "jsonl" else ["xyz"])
    assert "--max-tokens was 3" in specstep(*flags, "--max-tokens", 2).err
