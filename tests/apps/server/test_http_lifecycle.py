import resource
import signal
import socket
import sys

import pytest

from specstep import GuidedDecodingParams, SamplingParams
from specstep.apps.bench.engines.process import HOST
from specstep.apps.bench.engines.server import events
from support.cli import specstep
from support.mpi_jobs import MPIRUN
from support.servers import ENDLESS, HELLO, KEY, TEXT, client_of, start_server, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

# Makes the target fail on a prompt that starts with "!", and from then on after one with "#".
# On one that starts with "/", it hangs until there is a file of that name.
FAULTY = """
import os, time
from specstep.apps.cli import main
from specstep.models.native_engine import NativeEngine

forward, seen = NativeEngine.forward, set()

def failing(self, feeds):
    first = {feed.tokens[0] for feed in feeds}
    seen.update(first)
    while ord("/") in first and not os.path.exists(bytes(feeds[0].tokens)):
        time.sleep(0.01)
    if ord("!") in first or ord("#") in seen:
        raise RuntimeError("device lost")
    return forward(self, feeds)

NativeEngine.forward = failing
main()
"""


def assert_serves_like_the_library(server, library):
    guide = GuidedDecodingParams(regex="[a-z]{20}")
    params = SamplingParams(temperature=1, seed=2, n=2, guided_decoding=guide)
    with client_of(server) as client:
        answer = client.chat.completions.create(
            model="tiny", messages=HELLO, seed=2, n=2, extra_body={"guided_regex": guide.regex}
        )
        expected = [output.text for output in library.chat([HELLO], params)[0].outputs]
        assert [choice.message.content for choice in answer.choices] == expected
        endless = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
        with client.completions.create(model="tiny", prompt="x", stream=True, **endless) as stream:
            next(stream)
    assert server.becomes_idle()
    assert server.metrics()["rank_mismatches_total"] == 0


@pytest.mark.skipif(not MPIRUN, reason="needs mpirun")
def test_under_mpirun_it_serves_and_sigterm_finishes_running_requests(pair, library):
    command = (MPIRUN, "-n", "2", sys.executable, "-m", "specstep")
    with start_server(pair, command=command) as server:
        assert_serves_like_the_library(server, library)
        with server.send(TEXT, ENDLESS | {"max_tokens": 300, "stream": True}) as connection:
            chunks = events(connection.getresponse())
            next(chunks)
            server.process.terminate()
            assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0, server.log


def test_with_started_ranks_it_serves_and_a_lost_rank_ends_it(pair, library):
    with start_server(pair, "--tensor-parallel-size", 2) as server:
        assert_serves_like_the_library(server, library)
        with server.send(TEXT, ENDLESS | {"n": 100}) as waiting:
            wait_for(lambda: server.metrics()["num_requests_waiting"])
            [follower] = server.process.children()
            follower.kill()
            response = waiting.getresponse()
            assert response.status >= 500 and b"rank 1" in response.read()
        wait_for(lambda: server.call("/health")[0] == 503)
        assert server.process.wait(60) == 1


def test_a_failed_step_is_survived_and_a_stuck_or_dead_engine_is_reported(pair, tmp_path):
    flags, command = ("--max-batch-size", 1, "--step-timeout", 0.5), (sys.executable, "-c", FAULTY)
    with start_server(pair, *flags, command=command, SPECSTEP_API_KEY=KEY) as server:
        with server.send(TEXT, {"prompt": str(tmp_path / "go"), "max_tokens": 1}) as stuck:
            wait_for(lambda: server.call("/health")[0] == 503)
            assert server.call("/health")[1]["error"]["code"] == "engine_stuck"
            (tmp_path / "go").touch()
            assert stuck.getresponse().status == 200
        wait_for(lambda: server.call("/health")[0] == 200)

        assert server.call(TEXT, {"prompt": "!"})[0] == 500
        assert server.call(TEXT, {"prompt": "fine"})[0] == server.call("/health")[0] == 200
        status, answer = server.call(TEXT, {"prompt": ["#", "queued", "behind", "it"]})
        assert status >= 500 and "device lost" in answer["error"]["message"]
        wait_for(lambda: "device lost" in str(server.call("/health")))
        server.headers = {}
        status, answer = server.call("/health")
        assert status == 503 and "device lost" not in str(answer)
        assert server.process.wait(60) == 1
        assert "error: the engine has died" in server.log


def test_it_lifts_a_low_limit_on_files_and_a_second_signal_does_not_wait(pair):
    command = ("sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh", sys.executable, "-m", "specstep")
    with start_server(pair, command=command) as server, server.send(TEXT, ENDLESS | {"n": 128}):
        soft, hard = server.process.rlimit(resource.RLIMIT_NOFILE)
        assert soft == min(hard, 65536)
        wait_for(lambda: server.metrics()["num_requests_running"])
        server.process.terminate()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_a_port_in_use_is_reported_before_loading():
    with socket.create_server((HOST, 0)) as taken:
        done = specstep("serve", "--model", "unread", "--port", taken.getsockname()[1])
    assert done.status == 1 and "cannot listen on 127.0.0.1" in done.err
