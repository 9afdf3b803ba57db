import random
import sys
from collections.abc import Callable, Mapping


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def interleave(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round runs every trial, in a new order. A first round is thrown away."""
    order = random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(1 + rounds):
        for name in order.sample(list(trials), len(trials)):
            samples[name].append(trials[name]())
    return {name: series[1:] for name, series in samples.items()}
