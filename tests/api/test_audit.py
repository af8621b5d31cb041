import json
import os

import pytest
import torch

from specstep import LLM, SamplingParams
from specstep.audit import audit_llm, audit_verifier
from support.checkpoints import table_checkpoint
from support.cli import specstep


def verifier(drafts, q, p, generator, redraw=lambda p, q: (p - q).clamp(min=0)):
    for index, token in enumerate(drafts.tolist()):
        if torch.rand((), generator=generator) * q[index, token] >= p[index, token]:
            return [*drafts[:index], redraw(p[index], q[index]).multinomial(1, generator=generator)]
    return [*drafts, p[-1].multinomial(1, generator=generator)]


def redraws_from_p(*arguments):
    return verifier(*arguments, redraw=lambda p, q: p)


def test_an_exact_verifier_passes_and_the_report_states_its_power():
    report = audit_verifier(verifier, samples=2000)
    assert report.passed
    assert all(0.05 < finding.smallest_bias < 0.1 for finding in report.findings)
    assert "smallest bias" in str(report) and "false-alarm rate is at most 0.001" in str(report)


@pytest.mark.parametrize("faulty", [lambda *_: 1 / 0, lambda *_: [], lambda *_: [7]])
def test_a_verifier_that_breaks_fails(faulty):
    assert not audit_verifier(faulty, samples=10).passed


def test_the_command_exits_with_1_for_a_biased_verifier():
    run = specstep("check", "--verifier", f"{__file__}:redraws_from_p", "--samples", 500)
    assert run.status == 1 and run.out.startswith("FAIL")


@pytest.mark.parametrize("verification", ["auto", "rejection"])
def test_the_command_passes_a_real_pair(pair, verification):
    models = ["--model", pair.target, "--draft", pair.draft, "--verification", verification]
    run = specstep("check", *models, "--top-p", 0.9, "--random-seed", 0, "--json")
    report = json.loads(run.out)
    assert run.status == 0 and report["passed"]
    assert all("drafts kept" in finding["detail"] for finding in report["findings"])


def test_a_drafter_that_misreports_its_distribution_fails_the_distribution_test(tmp_path):
    target = table_checkpoint(tmp_path / "p", torch.tensor([0.5, 0.5]).log())
    draft = table_checkpoint(tmp_path / "q", torch.tensor([0.6, 0.4]).log())
    with LLM(target, draft=draft, draft_len=4, random_seed=0) as llm:
        sampler = llm.engine.executor.sampler
        sample_drafts = sampler.sample_drafts
        sampler.sample_drafts = lambda requests, logits, *rest, drawn, **_: sample_drafts(
            requests, 100 * logits, *rest
        )
        report = audit_llm(llm, SamplingParams(temperature=1), prompts=["a"])
    assert [finding.passed for finding in report.findings] == [True, True, False]


def test_logits_off_by_one_row_fail_the_comparison_with_plain_decoding(pair):
    with LLM(pair.target, draft=pair.draft, draft_len=4) as llm:
        engine = llm.engine.executor.engine
        forward = engine.forward
        engine.forward = lambda feeds: forward(feeds).roll(int(len(feeds[0].drafts) > 0), dims=0)
        assert not audit_llm(llm, SamplingParams(temperature=0)).passed


@pytest.mark.parametrize("disagrees", [False, True])
def test_the_ranks_are_audited_too(pair, disagrees):
    home = os.getpid()

    def nudge(tokens, logits):
        logits[65] += 50 * (disagrees and os.getpid() != home)

    params = SamplingParams(temperature=0, max_tokens=6, logits_processor=nudge)
    with LLM(pair.target, draft=pair.draft, tensor_parallel_size=2) as llm:
        finding = audit_llm(llm, params).findings[-1]
    assert finding.detail.startswith("2 ranks") and finding.passed is not disagrees
