"""Loses rank 1, or the starting process. It has no `__main__` guard, as a user's need not."""

import os
import signal
import sys
import time

from specstep import LLM, Drafter, SamplingParams
from specstep.ranks.launch import launched_rank

model, fault, size = sys.argv[1:]
print("the script runs", flush=True)


class Saboteur(Drafter):
    def prepare_draft_tokens(self, scheduled):
        if len(scheduled.generation_requests[0].tokens) < 5:
            return
        rank = int(os.environ.get("SPECSTEP_FOLLOWER", launched_rank()))
        if rank == 0 and fault.startswith("parent-"):
            os.kill(os.getpid(), getattr(signal, fault.removeprefix("parent-")))
        elif rank == 1 and fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, fault))
        elif rank == 1 and fault == "raise":
            raise OSError("the disk is on fire")
        elif rank == 1 and fault == "stuck":
            time.sleep(600)


if fault == "before" and launched_rank() == 1:
    raise OSError("the disk is on fire")
llm = LLM(model, draft=Saboteur(), draft_len=1, tensor_parallel_size=int(size), device="cpu")
if fault == "idle-stop" and launched_rank() == 1:
    os.kill(os.getpid(), signal.SIGSTOP)
llm.generate([1], SamplingParams(max_tokens=10, ignore_eos=True))
print("the script ends", flush=True)
