"""`make bench`. docs/benchmarks.md gives the method."""

import argparse
import sys

from bench import first_token, store_load
from bench.figures import markdown_table
from harness.server import SMALL_MODEL, has_gpu


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # More than 20 would not fit in the 2 GiB that vLLM's own cache has here.
    parser.add_argument("--prompts", type=int, default=12, choices=range(2, 21), metavar="2..20")
    parser.add_argument("--restarts", type=int, default=3, choices=range(1, 21), metavar="1..20")
    arguments = parser.parse_args()

    say("Loading from Cache")
    figures = store_load.measure()
    figures = first_token.measure(arguments.prompts, arguments.restarts, say) + figures
    print(f"\n{SMALL_MODEL}, {first_token.PROMPT_TOKENS:,} tokens. Warm is after a restart.")
    print(markdown_table(figures))
    print("A difference within the A/A control's spread is inconclusive.")
    if not has_gpu():
        print("A CPU computes slowly, which flatters cold over warm.")


if __name__ == "__main__":
    main()
