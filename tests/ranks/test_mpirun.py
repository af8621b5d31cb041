"""Real mpirun jobs. The checks themselves are in `jobs/`."""

import json
import os

import pytest
import torch

from support.mpi_jobs import MPIRUN, TESTS, assert_checks_pass, run_job


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_agree_and_equal_one_rank(models, ranks):
    assert_checks_pass("agreement.py", models, ranks=ranks)


def test_the_guard_repairs_planted_disagreements(models):
    assert_checks_pass("guard.py", models, ranks=2)


def test_every_way_of_calling_stays_in_lockstep(models):
    assert_checks_pass("calls.py", models, ranks=2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "rank 1 failed: OSError: the disk is on fire"),
        ("before", "the disk is on fire"),
        ("SIGKILL", "signal 9"),
        ("SIGSTOP", "rank 1 has not answered for 3 s"),
        ("idle-stop", "rank 1 has not answered for 3 s"),
        ("stuck", "rank 1 has not answered for 3 s"),
    ],
)
def test_a_lost_rank_ends_the_job_with_the_cause(models, fault, cause):
    limit = {"SPECSTEP_RANK_TIMEOUT": "3"}
    done = run_job("failing.py", models / "bare", fault, 2, ranks=2, timeout=90, **limit)
    assert done.returncode
    assert cause in done.stdout + done.stderr
    assert "the script ends" not in done.stdout


def test_the_embedded_loop_runs_under_mpirun(models):
    pair = ("--model", models / "target", "--draft", models / "draft")
    done = run_job(TESTS.parent / "scripts" / "embed_in_loop.py", "--mpi", *pair, ranks=2)
    assert "2 of 2 ranks have this output; 0 mismatches" in done.stdout, done.stderr


def test_the_command_line_prints_once_and_fails_without_hanging(models, tmp_path):
    command = (TESTS.parent / "api" / "__main__.py", "generate", "--model", models / "bare")
    path = tmp_path / "prompts.jsonl"
    done = run_job(*command, "--input", path, ranks=2, timeout=60, PYTHONSAFEPATH="1")
    assert done.returncode
    assert "No such file" in done.stderr
    path.write_text('{"prompt": [1, 2], "max_tokens": 3}\n')
    done = run_job(*command, "--input", path, ranks=2, timeout=60, PYTHONSAFEPATH="1")
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["token_ids"]) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--max-tokens", "many"), "--max-tokens"), (("--model", "/no/such/model"), "no such folder")],
    ids=["before MPI starts", "after"],
)
def test_the_command_line_reports_an_error_once(flags, cause):
    command = (TESTS.parent / "api" / "__main__.py", "generate", "a", *flags)
    done = run_job(*command, ranks=2, timeout=60, PYTHONSAFEPATH="1")
    [line] = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert done.returncode and cause in line


@pytest.mark.real_model
def test_a_real_model_equals_one_rank():
    assert_checks_pass("real_model.py", "HuggingFaceTB/SmolLM2-135M-Instruct", ranks=2)


@pytest.mark.gpu
@pytest.mark.parametrize("gpus", [1, 2], ids=["sharing one GPU", "through NCCL"])
def test_two_ranks_agree_on_cuda(models, gpus):
    pytest.importorskip("mpi4py")
    if not MPIRUN or torch.cuda.device_count() < gpus:
        pytest.skip(f"needs mpirun and {gpus} GPU(s)")
    seen = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:gpus]
    # One rank may wait while the other compiles kernels.
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(seen), "SPECSTEP_RANK_TIMEOUT": "120"}
    assert_checks_pass("on_gpus.py", models, ranks=2, **variables)
