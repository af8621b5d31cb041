"""Runs prompts with a target and a draft, and again without the draft, and compares the two."""

import argparse
import time
from dataclasses import replace

from specstep import LLM, RequestOutput, SamplingParams


def timed(
    llm: LLM, prompts: list[str], params: SamplingParams, cache_salt: str
) -> tuple[list[RequestOutput], float]:
    """Answers the prompts one at a time, and returns the results and the tokens a second."""
    start = time.perf_counter()
    results = [
        llm.chat([{"role": "user", "content": prompt}], params, cache_salt=cache_salt)[0]
        for prompt in prompts
    ]
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    return results, tokens / (time.perf_counter() - start)


def main() -> None:
    """Prints each answer, and exits non-zero if speculation changed one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["Explain tides."])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()

    params = SamplingParams(max_tokens=args.max_tokens, temperature=0.8, top_p=0.95, seed=args.seed)
    with LLM(args.model, draft=args.draft) as llm:
        # Different salts keep the second run from reusing the first one's cached prompts.
        results, speed = timed(llm, args.prompts, params, "speculative")
        plain, plain_speed = timed(llm, args.prompts, replace(params, draft_len=0), "plain")

    for result in results:
        stats = result.speculation
        print(f"{result.outputs[0].text!r}\n  accepted {stats.accepted} of {stats.drafted} drafts")
    print(f"{speed:.1f} tokens/s with the draft, {plain_speed:.1f} without, prompts included")
    if [r.outputs[0].token_ids for r in results] != [r.outputs[0].token_ids for r in plain]:
        raise SystemExit("speculation changed the text")
    print("The text is the same with and without the draft.")


if __name__ == "__main__":
    main()
