"""What a scraper reads of `auto`, and of the prefix cache."""

import re

from prometheus_client.parser import text_string_to_metric_families

from specstep import LLM, SamplingParams
from specstep.apps.server.metrics import Metrics
from specstep.executor.length_policy import SKIP_REASONS
from support.manual import ROOT


def test_the_manuals_metrics_and_reasons_are_those_served(pair):
    with LLM(pair.target, draft="ngram", random_seed=0) as llm:
        llm.generate([[1, 2] * 20], SamplingParams(max_tokens=9, ignore_eos=True))
        llm.generate([[1, 2] * 20], SamplingParams(max_tokens=4, ignore_eos=True, draft_len=0))
        llm.generate([[1, 2] * 20], SamplingParams(max_tokens=4, logit_bias={1: 99}))
        page = Metrics(llm.engine, "tiny").render().decode()
    samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
    values = {
        (
            s.name.removeprefix("specstep:"),
            s.labels.get("reason") or s.labels.get("source"),
        ): s.value
        for s in samples
    }
    assert values["spec_decode_auto_skips_total", "switched_off"] == 3
    assert values["spec_decode_num_draft_tokens_per_source_total", "copy"] > 0
    assert values["prefix_cache_queries_total", None] == 120
    assert values["prefix_cache_hits_total", None] == 2 * 32

    manual = (ROOT / "docs/own-traffic.md").read_text().partition("## In production")[2]
    names = re.findall(r"specstep:(\w+)", manual)
    assert names and set(names) <= {name for name, _ in values}
    assert set(re.findall(r"^\| `(\w+_\w+)` \|", manual, re.M)) == set(SKIP_REASONS)
