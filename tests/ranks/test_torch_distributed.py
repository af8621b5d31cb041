"""`torchrun`, and an embedder's own `torch.distributed` groups."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from specstep import LLM, RankError
from specstep.ranks.launch import launched_rank, launcher
from specstep.ranks.meeting import LOOPBACK, meet
from specstep.ranks.placement import choose_device
from support.cli import specstep
from support.mpi_jobs import run_job
from support.native import on_thread_ranks

UNDER_TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}


def test_an_embedders_groups_and_torchruns_ranks_split_a_model(models, tmp_path):
    done = run_job("torch_groups.py", models, tmp_path, timeout=120, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr


def test_torchruns_copies_can_still_work_alone(pair, monkeypatch):
    for name, value in (UNDER_TORCHRUN | {"PMI_RANK": "0", "PMI_SIZE": "3"}).items():
        monkeypatch.setenv(name, value)
    assert (launcher(), launched_rank()) == ("torchrun", 1)
    with pytest.raises(ValueError, match="tensor_parallel_size is 3, but torchrun has 2 ranks"):
        LLM(pair.target, tensor_parallel_size=3)
    run = specstep("generate", "--model", pair.target, "--tensor-parallel-size", 1, "a")
    assert run.status == 0 and run.out


def test_a_meeting_outlasts_a_failed_one_and_a_stray_connection():
    store = dist.HashStore()
    with pytest.raises(RankError, match="rank 0 has not joined the others in time"):
        meet(store, 1, 2, 0.05)

    def arrive(rank):
        return meet(store if rank == 0 else AfterAStray(), rank, 2, 20)

    class AfterAStray:
        check, get = store.check, store.get

        def set(self, key, value):
            if key == "specstep/ports/card/1":
                host, port, _ = json.loads(store.get("specstep/ports/card/0"))
                assert host == LOOPBACK
                with socket.create_connection((host, port)) as stray:
                    stray.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            store.set(key, value)

    with ThreadPoolExecutor(2) as pool:
        for first, second in zip(*pool.map(arrive, range(2)), strict=True):
            with first[1], second[0]:
                second[0].sendall(b"a")
                assert first[1].recv(1) == b"a"


@pytest.mark.parametrize(("current", "chosen"), [([0, 0], [0, 1]), ([3, 2], [3, 2])])
def test_ranks_keep_gpus_that_the_script_has_dealt_out(monkeypatch, current, chosen):
    own = threading.local()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: own.gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    def choose(ranks):
        own.gpu = current[ranks.rank]
        return choose_device(torch.device("cuda"), ranks).index

    assert on_thread_ranks(2, choose) == chosen
