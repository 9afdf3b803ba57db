"""A hit does not change who goes first."""

import pytest

from tests.scheduler.script import prompt_of

QUEUED = [prompt_of(seed, 40) for seed in range(12)]
pytestmark = pytest.mark.usefixtures("prompt_lookups")


def order_of(engine, *, hits, delay):
    """Of the admissions from a queue, which has a miss in it and is joined by an urgent request."""
    choice = {"extra_args": {"ucm_load": hits}}
    engine.drain()
    assert engine.core.reset_prefix_cache()
    engine.delays, admitted, admit = (delay, delay), [], engine.ucm._side.admit
    engine.ucm._side.admit = lambda each, *more: (
        admitted.append(each.request_id) or admit(each, *more)
    )
    names = [engine.add(prompt, 8 + n, priority=10, **choice) for n, prompt in enumerate(QUEUED)]
    engine.add(prompt_of(f"a miss {hits}", 40), 1, priority=10)
    engine.step_until(lambda: names[1] not in engine.live)
    engine.add(prompt_of(f"urgent {hits}", 40), 1, priority=-10)
    engine.drain()
    assert all(engine.first_computed[name] for name in names) == hits
    engine.ucm._side.admit = admit
    return [int(name) - int(names[0]) for name in dict.fromkeys(admitted)]


@pytest.mark.parametrize("delay", [0, 5])
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_requests_are_admitted_in_the_order_that_they_would_without_hits(start, policy, delay):
    engine = start(max_num_seqs=2, max_num_batched_tokens=128, scheduling_policy=policy)
    for prompt in QUEUED:
        engine.run(prompt)
    assert order_of(engine, hits=True, delay=delay) == order_of(engine, hits=False, delay=0)
