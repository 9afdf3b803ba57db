"""Time to the first token on three servers side by side: UCM, LMCache and no connector."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from bench.common.environments import PEERS, program
from bench.common.figures import UCM, Figure, as_samples, lag_control, ratio_figure, speed_figure
from bench.common.options import Options
from bench.common.page_cache import drop_from_page_cache, read_into_page_cache
from bench.common.trials import say
from bench.engine import lmcache_daemon
from bench.engine.servers import CACHE_BYTES, PLAIN, Answer, Engines, ask, engines, prompt
from bench.store.drivers import data_files
from bench.store.runner import LMCACHE

# LMCache's best case, whole chunks; and one that ends 16 tokens past a block, and 144 past a chunk.
WHOLE_CHUNKS, ORDINARY = 2048, 2192
_PLAIN_AGAIN = "plain again"
_LOAD = "UCM's load"  # the part of its time
_ALL_SERVERS = (UCM, LMCACHE, PLAIN, _PLAIN_AGAIN)
_BLOCK_TOKENS, _BLOCKS_IN_GIB = 128, 180

Answers = dict[str, list[Answer]]


class _Run:
    def __init__(self, side_by_side: Engines, prompts: int) -> None:
        self._engines = side_by_side
        self._servers = side_by_side.servers
        self._workspace = side_by_side.workspace
        self._directories = {UCM: self._workspace.disk, LMCACHE: self._workspace.root / "lmcache"}
        self._prompts = [prompt(f"prompt {number}", ORDINARY) for number in range(prompts)]
        self._texts: dict[tuple[int, int], str] = {}
        self._order = random.Random(0)
        side_by_side.start(PLAIN)
        self._start(with_lmcache=True)

    def misses(self) -> Answers:
        say(f"Computing {len(self._prompts)} prompts on each server")
        return self._each_prompt((UCM, LMCACHE, PLAIN), ORDINARY, None)

    def hits_from_memory(self, tokens: int) -> Answers:
        say(f"Asking for {tokens} tokens again, with vLLM's own cache emptied under each connector")
        for name in self._directories:
            self._servers[name].reset_prefix_cache()
        return self._each_prompt(_ALL_SERVERS, tokens, "Cache")

    def hits_after_restart(self, tokens: int, *, from_page_cache: bool) -> Answers:
        """Out of the page cache the disk sets the pace, so LMCache is left out."""
        self._servers[UCM].stop()
        self._workspace.remove_pool()
        self._servers[LMCACHE].stop()
        self._daemon.close()
        self._start(with_lmcache=from_page_cache)
        say(f"Asking for {tokens} tokens, {'in' if from_page_cache else 'out of'} the page cache")
        names = [name for name in _ALL_SERVERS if from_page_cache or name != LMCACHE]
        prepare = read_into_page_cache if from_page_cache else drop_from_page_cache

        def prepare_files(name: str) -> None:
            if name in self._directories:
                prepare(data_files(self._directories[name]))

        return self._each_prompt(names, tokens, "Posix", prepare_files)

    def _start(self, *, with_lmcache: bool) -> None:
        side_by_side = self._engines
        side_by_side.start(UCM, side_by_side.ucm_flags())
        if with_lmcache:
            log = self._workspace.root / "daemon.log"
            daemon = lmcache_daemon.Daemon(self._directories[LMCACHE], CACHE_BYTES, log)
            self._daemon = side_by_side.stack.enter_context(closing(daemon))
            side_by_side.start(LMCACHE, daemon.connector_flags(), program(PEERS, "vllm"))
            self._servers[LMCACHE].wait_until_serving()
            lmcache_daemon.unlink_shared_pool(self._servers[LMCACHE])
        side_by_side.wait_until_ready()

    def _each_prompt(
        self,
        names: Sequence[str],
        tokens: int,
        tier: str | None,
        prepare: Callable[[str], None] = lambda _: None,
    ) -> Answers:
        answers: Answers = defaultdict(list)
        for number, whole in enumerate(self._prompts):
            for name in self._order.sample(names, len(names)):
                prepare(name)
                answer = ask(self._servers[PLAIN if name == _PLAIN_AGAIN else name], whole[:tokens])
                if self._texts.setdefault((number, tokens), answer.text) != answer.text:
                    raise RuntimeError(f"the {name} server gave another answer to prompt {number}")
                self._check_sources(name, answer, tier)
                answers[name].append(answer)
                if name == UCM and tier:
                    seconds = self._servers[UCM].last_load_seconds()
                    answers[_LOAD].append(replace(answer, seconds=seconds))
        return answers

    def _check_sources(self, name: str, answer: Answer, tier: str | None) -> None:
        sources = answer.sources
        hit, other = sources.own_cache, sources.connector
        if name in self._directories:
            hit, other = other, hit
        most = lmcache_daemon.CHUNK_TOKENS if name == LMCACHE else _BLOCK_TOKENS
        as_expected = (hit and sources.computed <= most) if tier else not hit
        if other or not as_expected:
            raise RuntimeError(f"{name} was to {'hit' if tier else 'miss'}, but: {sources}")
        if name == UCM and tier and list(served := self._servers[UCM].last_load()) != [tier]:
            raise RuntimeError(f"{tier} was to serve every block, but: {served}")


def _seconds(passes: Sequence[Answers], name: str) -> list[float]:
    return [answer.seconds for answers in passes for answer in answers[name]]


def _against_lmcache(name: str, passes: Sequence[Answers], least: float) -> Figure:
    control = (_seconds(passes, _PLAIN_AGAIN), _seconds(passes, PLAIN))
    samples = {each: _seconds(passes, each) for each in (UCM, LMCACHE)}
    computed = ", ".join(
        f"{each} {statistics.median_low(answer.sources.computed for answer in passes[0][each])}"
        for each in samples
    )
    note = f"tokens left to compute: {computed}"
    return speed_figure(name, {**samples, **as_samples(control)}, least=least, note=note)


def _against_own_hit(name: str, passes: Sequence[Answers], most: float | None = None) -> Figure:
    plain = _seconds(passes, PLAIN)
    control = (_seconds(passes, _PLAIN_AGAIN), plain)
    figure = ratio_figure(name, _seconds(passes, UCM), plain, control=control, most=most)
    load = statistics.median(_seconds(passes, _LOAD))
    ours, own = (
        statistics.median(answer.queued for answers in passes for answer in answers[each])
        for each in (UCM, PLAIN)
    )
    waits = f"queued for {ours * 1000:.1f} ms against {own * 1000:.1f}"
    return replace(figure, note=f"{waits}; the load takes {load * 1000:.1f} ms")


def _cold_over(
    name: str, cold: Answers, passes: Sequence[Answers], least: float | None = None
) -> Figure:
    warm = _seconds(passes, UCM)
    over = _seconds([cold], PLAIN) * len(passes)
    return ratio_figure(name, over, warm, control=lag_control(warm), least=least)


def measure(options: Options) -> list[Figure]:
    lengths, repeats = (WHOLE_CHUNKS, ORDINARY), range(options.repeats)
    # The plain server caches one more block whenever it computes a prompt's last block again.
    blocks = options.prompts * (math.ceil(ORDINARY / _BLOCK_TOKENS) + 2 * (1 + options.repeats))
    with engines(pool_gib=math.ceil(blocks / _BLOCKS_IN_GIB)) as side_by_side:
        run = _Run(side_by_side, options.prompts)
        cold = run.misses()
        warm = {tokens: [run.hits_from_memory(tokens) for _ in repeats] for tokens in lengths}
        restarted = {
            tokens: [run.hits_after_restart(tokens, from_page_cache=True) for _ in repeats]
            for tokens in lengths
        }
        dropped = [run.hits_after_restart(ORDINARY, from_page_cache=False)]
    return [
        *(
            _against_lmcache(f"First token {when}, {tokens:,} tokens", passes[tokens], least)
            for when, passes, least in (("warm", warm, 1.5), ("after a restart", restarted, 2))
            for tokens in lengths
        ),
        _cold_over("No cache over UCM after a restart", cold, restarted[ORDINARY], 30),
        _cold_over("  with the files out of the page cache", cold, dropped),
        _against_own_hit("UCM after a restart over vLLM's own hit", restarted[ORDINARY], 1.1),
        _against_own_hit("  with the files out of the page cache", dropped),
        _against_own_hit("  from Cache, with no restart", warm[ORDINARY]),
    ]
