"""Load or recompute, on a clock that only the tests move."""

import random

import numpy as np
import pytest

from ucm._prefix.messages import LoadDeadlines, Timing
from ucm._prefix.scheduler.policy import LoadOptions, Policy
from ucm._prefix.worker.loads import RunningLoad

RECORD, TOKENS = 128, 4096  # a token is a byte
TOKEN_SECONDS = 0.001


class Rig:
    def __init__(self, tiers=("Cache", "Posix")):
        self.now = 1000.0
        self.tiers = tiers
        self.policy = Policy(tiers, RECORD, 2, lambda: self.now)

    def step(self, chunk, seconds, decodes=0):
        self.policy.steps.begin([chunk], len(chunk) + decodes)
        self.now += seconds
        self.policy.steps.end()

    def warm(self):
        """TOKENS then take about four seconds."""
        for start in (0, 1024, 2048, 3072):
            self.step(range(start, start + 1024), 1024 * TOKEN_SECONDS)
        return self

    def prefill(self, start, end):
        return self.policy.prefill.seconds(start, np.array([end]))[0]

    def offer(self, tokens=TOKENS, cached=0):
        ends = np.arange(RECORD, tokens + 1, RECORD)
        sizes = np.zeros((len(ends), len(self.tiers)))
        sizes[:, 0] = np.minimum(ends, cached)
        sizes[:, -1] += np.maximum(ends - cached, 0)
        return LoadOptions(0, ends, sizes)

    def choose(self, *arguments, **options):
        return self.policy.choose(self.offer(*arguments, **options)).end

    def load(self, seconds, at_most=None, landed=TOKENS):
        self.policy.begin_load("load", self.offer())
        self.now += seconds
        sizes = [0] * (len(self.tiers) - 1) + [landed]
        self.policy.note_load("load", Timing(sizes, seconds, at_most or seconds, landed < TOKENS))
        self.policy.end_load("load")

    def settle(self, seconds):
        for _ in range(12):
            self.load(seconds)
        return self


def test_prefill_is_predicted_far_along_despite_a_warm_up_noise_and_small_steps():
    rig, chance = Rig(), random.Random(0)

    def cost(start, end):
        return 1e-4 * (end - start) * (1 + (start + end) / 2 / 2000)

    rig.step(range(2048), 30)
    for start in (0, 2048, 4096, 6144) * 2:
        rig.step(range(start, start + 2048), cost(start, start + 2048) * chance.uniform(0.95, 1.05))
    for _ in range(100):
        rig.step(range(40), 0.03)
        rig.step(range(600), 9, decodes=700)
    for start, end in ((0, 1000), (0, 30000), (20000, 21000)):
        assert rig.prefill(start, end) == pytest.approx(cost(start, end), rel=0.15)


def test_a_step_that_was_planned_while_another_ran_is_timed_from_that_ones_end():
    rig = Rig()
    rig.policy.steps.begin([range(1000)], 1000)
    for _ in range(5):
        rig.policy.steps.begin([range(1000)], 1000)
        rig.now += 1
        rig.policy.steps.end()
    assert rig.prefill(0, 1000) == pytest.approx(1)


def test_a_hit_in_cache_is_computed_only_if_long_steps_would_cost_more_than_all_then_lose():
    def loaded(rig, tokens, requests):
        wait = rig.policy.wait_for_steps(requests)
        return rig.policy.choose(rig.offer(tokens, cached=tokens), wait=wait).end

    rig = Rig().warm()  # two steps take as long as 2,048 tokens
    assert [loaded(rig, tokens, 2) for tokens in (512, 2048)] == [0, 2048]
    assert loaded(rig, 512, 8) == 512
    rig.step(range(0), 0.008, decodes=2)
    rig.step(range(1024), 1024 * TOKEN_SECONDS)
    assert loaded(rig, RECORD, 2) == RECORD


def test_an_untried_tier_is_loaded_from_but_must_keep_pace_with_the_engine():
    rig = Rig().warm()
    assert rig.choose() == TOKENS
    assert rig.policy.begin_load("first", rig.offer()) == pytest.approx((1.02, 4.5), rel=0.02)


def test_one_load_that_was_given_up_is_enough_to_compute_the_next_and_say_why():
    rig = Rig().warm()
    rig.load(1, landed=0)
    choice = rig.policy.choose(rig.offer())
    assert choice.end == 0
    assert choice.reason.startswith("Posix would take 32.00 s")


def test_a_load_that_was_given_up_too_soon_to_show_its_speed_counts_as_slow():
    rig = Rig().warm()
    seconds = rig.policy.begin_load("short", rig.offer(512)).for_a_quarter / 2
    rig.policy.note_load("short", Timing([0, 0], seconds, seconds, was_late=True))
    rig.policy.end_load("short")
    assert rig.choose(512) == 0


@pytest.mark.parametrize(("seconds", "end"), [(1, TOKENS), (4.3, TOKENS), (5, 0)])
def test_a_load_is_declined_only_if_it_is_clearly_slower(seconds, end):
    assert Rig().warm().settle(seconds).choose() == end


def test_only_the_part_that_is_faster_to_load_is_claimed():
    assert Rig().warm().settle(20).choose(cached=1024) == 1024


def test_a_brief_load_is_never_declined_or_hurried():
    rig = Rig()
    for _ in range(3):
        rig.step(range(1024), 0.0001)
    rig.settle(0.09)
    assert rig.choose() == TOKENS
    assert rig.policy.begin_load("brief", rig.offer()) == (0.25, 0.25)


def test_noise_does_not_turn_a_tier_away():
    rig, chance = Rig().warm(), random.Random(0)
    for number in range(200):
        rig.load(6 if number % 10 == 5 else chance.uniform(1.5, 3))
        assert rig.choose() == TOKENS


def test_a_load_that_ended_at_some_time_in_a_long_step_does_not_count_as_slow():
    rig = Rig().warm().settle(1)
    for _ in range(12):
        rig.load(0.001, at_most=60)
    assert rig.choose() == TOKENS


def test_the_wait_behind_other_loads_counts_until_they_end():
    rig = Rig().warm().settle(2)
    ends = []
    for name in "abc":
        ends.append(rig.choose())
        rig.policy.begin_load(name, rig.offer())
    assert ends == [TOKENS, TOKENS, 0]
    assert rig.choose(cached=TOKENS) == TOKENS
    assert rig.policy.choose(rig.offer(), starts_now=False).end == TOKENS
    for name in "abc":
        rig.policy.end_load(name)
    assert rig.choose() == TOKENS


def test_a_quick_probe_brings_a_tier_back_and_a_slow_one_turns_none_away():
    rig = Rig().warm().settle(20)
    rig.policy.note_prefetch([0, 512], 2.5)
    assert rig.choose() == 0
    rig.policy.note_prefetch([0, 512], 0.1)
    assert rig.choose() == TOKENS
    rig.policy.note_prefetch([0, 512], 60)
    assert rig.choose() == TOKENS


@pytest.mark.parametrize(("tiers", "memory"), [(("Posix",), 60), (("Cache", "Posix"), 600)])
def test_a_tier_that_is_shunned_gets_another_trial(tiers, memory):
    rig = Rig(tiers).warm().settle(20)
    rig.now += memory - 1
    assert rig.choose() == 0
    rig.now += 2
    assert rig.choose() == TOKENS


def test_an_engine_that_was_never_timed_computes_the_tail_of_a_long_load():
    rig = Rig().settle(0.5)
    assert rig.choose() == TOKENS
    assert rig.settle(3).choose() == TOKENS - 256
    assert rig.warm().choose() == TOKENS


class Pending:
    def __init__(self, has_ended=False):
        self.has_ended, self.is_cancelled = has_ended, False

    def wait(self, _seconds):
        return self.has_ended

    def cancel(self):
        self.is_cancelled = True


@pytest.mark.parametrize(("head_has_landed", "allowed"), [(False, 1), (True, 4)])
def test_a_load_is_given_up_by_the_time_since_its_turn(head_has_landed, allowed):
    rest = Pending()
    load = RunningLoad(
        [(None, Pending(head_has_landed)), (None, rest)], LoadDeadlines(1, 4), started=0
    )
    for now in (100, 99.9 + allowed):
        load.check_deadlines(now)
    assert not rest.is_cancelled
    load.check_deadlines(100.1 + allowed)
    assert rest.is_cancelled


def test_the_wait_for_a_gpus_earlier_steps_does_not_count_against_a_load():
    head, steps_are_over = Pending(), False
    load = RunningLoad(
        [(None, head)], LoadDeadlines(1, 4), started=0, may_land=lambda: steps_are_over
    )
    for now in (0, 50):
        load.check_deadlines(now)
    steps_are_over = True
    for now in (100, 100.5):
        load.check_deadlines(now)
    assert (head.is_cancelled, load.ran_for) == (False, 0.5)
