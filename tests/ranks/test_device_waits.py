"""What a captured step needs of its ranks, which here are threads. An event stands for a GPU."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from specstep import RankError
from specstep.ranks.communicator import OwnCopy, SingleRank, as_communicator
from specstep.ranks.group import RankGroup
from specstep.ranks.link import Kind
from specstep.ranks.routes import choose_route
from specstep.ranks.socket_link import SocketLink

STUCK = SimpleNamespace(query=lambda: False)


@pytest.fixture
def groups():
    ends = socket.socketpair()
    groups = [RankGroup(SocketLink(rank, {1 - rank: ends[rank]}), 20) for rank in range(2)]
    groups[0].can_capture = True
    yield groups
    for group in groups:
        group.close()


def test_only_what_never_passes_through_the_host_can_be_captured(groups):
    own = SimpleNamespace(rank=0, size=2, all_gather=lambda value: [value, 7])
    assert SingleRank().can_capture and OwnCopy(groups[1]).can_capture
    assert not (groups[1].can_capture or as_communicator(own).can_capture)
    assert as_communicator(own).all_gather(3) == [3, 7]


@pytest.mark.parametrize("widths", [(3, 3), (4, 1), (2, 0)])
def test_torchs_gather_joins_any_rows_and_widths(groups, widths, monkeypatch):
    monkeypatch.setenv("SPECSTEP_RANK_ROUTE", "gloo")
    monkeypatch.setattr("specstep.ranks.distributed._loopback_interface", lambda: None)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    whole = torch.randn(3, sum(widths))

    def gather(group):
        choose_route(torch.device("cpu"), group)
        mine = whole.split(widths, dim=1)[group.rank]
        return [group.gather_columns(mine[:rows], widths) for rows in range(4)]

    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(gather, groups):
            assert all(torch.equal(result, whole[:rows]) for rows, result in enumerate(results))
    assert not groups[0].can_capture


def test_a_wait_for_the_device_ends_with_the_cause_when_a_rank_fails(groups):
    groups[1]._link.send(Kind.BROADCAST, b"")
    groups[1].close(OSError("the disk is on fire"))
    with pytest.raises(RankError, match="rank 1 failed: OSError: the disk is on fire"):
        OwnCopy(groups[0]).wait_for_device(STUCK)


def test_a_wait_for_the_device_is_timed(groups):
    groups[0].timeout = 0.15
    with pytest.raises(RankError, match=r"the device, or a rank that it waits for, has not answ"):
        groups[0].wait_for_device(STUCK)
    with pytest.raises(RankError, match="the device"):
        groups[1].all_gather(0)


def test_a_quicker_rank_may_go_on_and_leave_meanwhile(groups):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(groups[1].all_gather, "b")
        groups[0].wait_for_device(SimpleNamespace(query=lambda: bool(groups[0]._early[1])))
        assert groups[0].all_gather("a") == answer.result() == ["a", "b"]
    groups[1].close()
    groups[0].wait_for_device(SimpleNamespace(query=lambda: bool(groups[0]._early[1])))
    with pytest.raises(RankError, match="rank 1 has shut down"):
        groups[0].all_gather(0)
