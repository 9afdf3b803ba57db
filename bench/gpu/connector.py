"""Whether hits give the right tokens and logprobs after a restart, on a tiny generated model."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from bench.gpu.engine import TAIL, Engine, apart, new_prompt, running, ucm_connector
from bench.gpu.setups import HEAD_SIZE, LLAMA_8B, Setup
from harness.models import make_model
from ucm._cli.local_server import LOAD_LINE, served_by_tier

_RECORD_TOKENS, _RECORDS = 128, 8
_TOKENS = _RECORD_TOKENS * _RECORDS
_PAGES_OF_8B = {
    "head_dim": HEAD_SIZE,
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), LLAMA_8B.kv_heads),
}
# One rounding of a logit in bfloat16 would exceed the tolerance. Few requests need few graphs.
_FLAGS = {"dtype": "float16", "max_num_seqs": 4}
_TOLERANCE = 0.02
_WRITE_SECONDS = 20


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[float]
    cached: int

    def gap(self, other: "Answer") -> float:
        return max(abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=True))

    def matches(self, other: "Answer") -> bool:
        pairs = zip(self.logprobs, other.logprobs, strict=True)
        return self.tokens == other.tokens and all(abs(a - b) <= _TOLERANCE for a, b in pairs)

    def against(self, other: "Answer") -> str:
        same = "the same" if self.tokens == other.tokens else "other"
        return f"{same} tokens, logprobs within {self.gap(other):.2g}"


def _answer(engine: Engine, prompt: list[int]) -> Answer:
    output = engine.ask(prompt, 4, logprobs=0)
    (choice,) = output.outputs
    tokens = list(choice.token_ids)
    logprobs = [step[token].logprob for token, step in zip(tokens, choice.logprobs, strict=True)]
    return Answer(tokens, logprobs, output.num_cached_tokens)


@contextmanager
def _running(setup: Setup, *, by_layer: bool) -> Iterator[Engine]:
    workspace = setup.workspace
    settings = workspace.settings(cache_buffer_capacity_gb="128MiB")
    settings |= {"recompute_if_faster": False, "use_layerwise": by_layer}
    with running(setup, workspace.root / "model", ucm_connector(settings), **_FLAGS) as engine:
        yield engine
    workspace.remove_pool()


def _store(setup: Setup, prompt: list[int]) -> Answer:
    """Returns a hit in vLLM's own cache, which is rounded as UCM's hits are, unlike a miss."""
    with _running(setup, by_layer=False) as engine:
        cold, own = _answer(engine, prompt), _answer(engine, prompt)
        deadline = time.monotonic() + _WRITE_SECONDS
        while (stored := len(setup.workspace.records())) < _RECORDS:
            if time.monotonic() > deadline:
                raise RuntimeError(f"only {stored} of {_RECORDS} records reached the disk")
            engine.forget()
        control = _answer(engine, new_prompt(_RECORD_TOKENS, seed=1) + prompt[_RECORD_TOKENS:])
    say = setup.report.results.add
    say(f"- A miss, against a hit in vLLM's own cache: {cold.against(own)}")
    say(f"- The control, a prompt with one other record: {control.against(own)}")
    if (cold.cached, own.cached) != (0, _TOKENS):
        raise RuntimeError(f"{cold.cached} and {own.cached} tokens hit, not 0 and {_TOKENS}")
    if control.matches(own):
        raise RuntimeError("the control matches, so wrong KV would not show")
    return own


def _restore(setup: Setup, prompt: list[int], expected: Answer, by_layer: bool) -> bool:
    log, say, verdicts = setup.report.log, setup.report.results.add, []
    mode = " with `use_layerwise`" if by_layer else ""

    def judge(is_right: bool, text: str) -> None:
        verdicts.append(is_right)
        say(f"- {'Right' if is_right else 'WRONG'}{mode}: {text}")

    log.news()
    with _running(setup, by_layer=by_layer) as engine:
        engine.forget()
        start = log.news()
        paths = re.findall(r"copying KV on (\w+)\S* by the (\w+) path", start)
        judge(paths == [(setup.device, "native")], f"the device and copy path are {paths}")
        if by_layer and "Init UCMLayerWiseConnector" not in start:
            judge(False, "the setting has no effect")
        for tier in ("Posix", "Cache"):
            answer = _answer(engine, prompt)
            engine.forget()
            loads = [tiers for _, tiers in re.findall(LOAD_LINE, log.news())]
            is_served = [list(served_by_tier(each)) for each in loads] == [[tier]]
            is_whole = answer.cached == _TOKENS and "then failed" not in "".join(loads)
            judge(
                is_served and is_whole and answer.matches(expected),
                f"from {tier}, {answer.cached} tokens hit {loads}, {answer.against(expected)}",
            )
    return all(verdicts)


def check(setup: Setup) -> None:
    apart(partial(make_model, setup.workspace.root / "model", "dense", **_PAGES_OF_8B))
    prompt = new_prompt(_TOKENS + TAIL, seed=0)
    expected = apart(_store, setup, prompt)
    verdicts = [apart(_restore, setup, prompt, expected, mode) for mode in (False, True)]
    if not all(verdicts):
        raise RuntimeError("a hit after a restart is wrong")
