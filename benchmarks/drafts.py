"""The accepted share and the speed of draft="lookup", on an editing prompt and a free one.

python -m benchmarks.drafts
"""

import argparse
import functools
import statistics

import gatework as gw

PASSAGE = (
    "The ferry left the harbour at dawn, with forty passengers and a load of timber. By noon the "
    "wind had turned, and the captain steered for the lee of the island. They waited there for "
    "two days, fishing and playing cards, until the sea was calm enough to go on. When they "
    "reached the mainland, the captain thanked each passenger and gave back half of the fare."
)
PROMPTS = {
    "editing": f'Rewrite this text, and replace "captain" with "skipper":\n\n{PASSAGE}',
    "free": "Why is the sky blue?",
}
NEW_TOKENS, RUNS = 96, 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype")
    parser.add_argument("--quantize")
    parser.add_argument("--draft-tokens", type=int, nargs="+", default=[4])
    arguments = parser.parse_args()
    loaded = gw.load(arguments.model, dtype=arguments.dtype, quantize=arguments.quantize)
    ways = {"no draft": {}}
    for count in arguments.draft_tokens:
        ways[f"lookup of {count}"] = {"draft": "lookup", "draft_tokens": count}
    for name, prompt in PROMPTS.items():
        chat = [{"role": "user", "content": prompt}]
        answer = functools.partial(gw.generate, *loaded, chat, max_new_tokens=NEW_TOKENS)
        # The ways take turns, so that other work on the machine slows them alike. One run compiles.
        runs = [[answer(**way) for way in ways.values()] for _ in range(RUNS + 1)]
        for way, own in zip(ways, zip(*runs[1:], strict=True), strict=True):
            result, rate = own[0], statistics.median(each.tokens_per_second for each in own)
            parts = [f"{name}, {way}: {len(result.tokens)} tokens at {rate:.1f} a second"]
            if result.drafted_tokens:
                parts.append(f"{result.accepted_share:.0%} of {result.drafted_tokens} accepted")
                parts.append("the same tokens" if result.tokens == runs[0][0].tokens else "others")
            print("; ".join(parts), flush=True)


if __name__ == "__main__":
    main()
