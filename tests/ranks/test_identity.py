import dataclasses
import functools
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers

from specstep import LLM, GuidedDecodingParams, RankError, SamplingParams
from specstep.executor.identity import identify
from specstep.executor.job import Submission
from support.cli import specstep

WORDS = {"one", "two", "three", "four", "five"}


@dataclasses.dataclass
class Holds:
    value: object

    def __call__(self, tokens, logits):
        pass


def capturing(value):
    return lambda tokens, logits: value


def local_instance(value):
    class Local:
        def __call__(self, tokens, logits):
            return value

    return Local()


def identities():
    held = [1, 2, WORDS, WORDS - {"one"}, torch.ones(3), torch.zeros(3), re.compile("a"), {"a": 1}]
    processors = [
        *map(Holds, [*held, threading.Lock()]),
        *map(capturing, held),
        *map(local_instance, held),
        *(functools.partial(print, each) for each in held),
        *map(transformers.NoRepeatNGramLogitsProcessor, (2, 3)),
        lambda tokens, logits: logits + 1,
        lambda tokens, logits: logits + 2,
        [Holds(1), Holds(2)],
        [Holds(2), Holds(1)],
    ]
    options = [
        *({"logits_processor": processor} for processor in processors),
        {"stop": list(WORDS)},
        {"bad_words": list(WORDS)},
        {"logit_bias": {ord(word[1]): 1.0 for word in WORDS}},
        {"guided_decoding": GuidedDecodingParams(choice=list(WORDS))},
        {"guided_decoding": GuidedDecodingParams(json={"properties": {"a": {}, "b": {}}})},
        {"guided_decoding": GuidedDecodingParams(json={"properties": {"b": {}, "a": {}}})},
    ]
    submissions = [Submission(0, None, [1], SamplingParams(**own), None, 0) for own in options]
    submissions += [Submission(0, None, [1], SamplingParams(), salt, 0) for salt in (None, "a")]
    return identify(submissions)


def test_every_difference_counts_and_the_process_does_not():
    mine = identities()
    assert len(set(mine)) == len(mine)
    here = Path(__file__).parent
    variables = {"PYTHONHASHSEED": "1", "PYTHONPATH": f"{here}:{here.parent}"}
    code = "import test_identity; print(test_identity.identities())"
    other = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    assert other.decode().strip() == str(mine)


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ("LOCAL_RANK", {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}),
        ("srun", {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}),
    ],
)
def test_copies_without_mpi_are_refused_unless_each_is_to_work_alone(
    pair, monkeypatch, launcher, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RankError, match=f"{launcher} has started 2 copies"):
        LLM(pair.target)
    run = specstep("generate", "--model", pair.target, "a")
    assert run.status == 1 and launcher in run.err and not run.out
    with LLM(pair.target, tensor_parallel_size=1) as llm:
        assert llm.generate("a", SamplingParams(max_tokens=1))[0].outputs[0].token_ids


def test_a_route_leaves_the_environment_as_it_was(pair, monkeypatch):
    monkeypatch.setenv("SPECSTEP_RANK_ROUTE", "gloo")
    with LLM(pair.target, tensor_parallel_size=2, device="cpu"):
        assert not [name for name in os.environ if name.endswith("_SOCKET_IFNAME")]
