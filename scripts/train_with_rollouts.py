"""Trains a model to be brief by policy gradients, on rollouts that specstep generates.

The draft is the policy itself, rounded to 8 bits, so both get the new weights after each step.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from specstep import LLM, RequestOutput, SamplingParams

QUESTIONS = ("Why is the sea salty?", "What do bees eat?")
# Both sides compute in float32, and only the order of their sums differs.
TOLERANCE = 2e-3


def trainer_logprobs(model: Any, results: Sequence[RequestOutput]) -> Tensor:
    """Returns the `[tokens]` logprobs of all samples' tokens, one sample after another."""
    rows = []
    for result in results:
        for output in result.outputs:
            ids = torch.tensor([result.prompt_token_ids + output.token_ids])
            count = len(output.token_ids)
            logits = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0]
            rows.append(logits.log_softmax(-1).gather(1, ids[0, -count:, None])[:, 0])
    return torch.cat(rows)


def rollout_logprobs(results: Sequence[RequestOutput]) -> Tensor:
    """Returns the same as specstep has reported them."""
    outputs = (output for result in results for output in result.outputs)
    pairs = (zip(each.token_ids, each.logprobs or (), strict=True) for each in outputs)
    return torch.tensor([entry[token].logprob for sample in pairs for token, entry in sample])


def advantages(results: Sequence[RequestOutput]) -> Tensor:
    """Gives each of the `[tokens]` its sample's reward, against the other samples of its prompt."""
    rows = []
    for result in results:
        rewards = torch.tensor([-float(len(output.text.encode())) for output in result.outputs])
        scores = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        rows.append(
            scores.repeat_interleave(torch.tensor([len(o.token_ids) for o in result.outputs]))
        )
    return torch.cat(rows)


def main() -> None:
    """Prints each step's largest difference in a logprob, and exits non-zero if it is large."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args()

    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    options: dict[str, Any] = {"device": "cpu", "kv_cache_tokens": 2048, "dtype": "float32"}
    with LLM(
        args.model, draft=args.model, draft_quantization="int8", draft_len=3, **options
    ) as llm:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        for step in range(args.steps + 1):
            params = SamplingParams(
                n=4, temperature=1, seed=step, logprobs=0, max_tokens=args.max_tokens
            )
            results = llm.chat(chats, params)
            llm.sleep()

            logprobs = trainer_logprobs(model, results)
            gap = (logprobs.detach() - rollout_logprobs(results)).abs().max()
            accepted = sum(result.speculation.accepted for result in results)
            print(
                f"after {step} updates: {len(logprobs)} tokens, {accepted} of them drafts; "
                f"logprobs differ from the trainer's by {gap:.1e} at most"
            )
            if not gap < TOLERANCE:
                raise SystemExit("the rollouts are not the trainer's policy")
            if step == args.steps:
                break
            (-advantages(results) * logprobs).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                moved = (trainer_logprobs(model, results) - logprobs).abs().max()
            print(f"  the next update moves them by up to {moved:.1e}")

            llm.update_weights(model.state_dict())
            llm.update_weights(model.state_dict(), draft=True)
            llm.wake_up()


if __name__ == "__main__":
    main()
