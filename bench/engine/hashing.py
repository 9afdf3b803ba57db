"""Block ids for a long prompt, from vLLM's own request."""

import functools
import importlib.util
import random
import statistics
import time
from collections.abc import Callable, Sized
from contextlib import closing
from types import SimpleNamespace
from typing import Any

from bench.common.environments import OURS, PEERS, UPSTREAM, Remote
from bench.common.figures import UCM, UCM_AGAIN, Figure, ratio_figure, speed_figure
from bench.common.options import Options
from bench.common.trials import interleave

_TOKENS = 128 << 10
_BLOCK_TOKENS = (16, 128, 256)  # vLLM's on a GPU; on a CPU, and upstream's advice; LMCache's
_VLLM_HASHES = ("sha256", "sha256_cbor", "xxhash", "xxhash_cbor")

Hasher = Callable[[Any], Sized]


def _ucm(block_tokens: int) -> Hasher:
    from ucm._settings.config import Options as ConnectorOptions
    from ucm.integration.vllm._identity.chains import Chains, RequestChain

    config = SimpleNamespace(
        num_prefill_lookahead_tokens=0,
        lora_config=None,
        model_config=SimpleNamespace(multimodal_config=None),
    )
    chains = Chains(config, ConnectorOptions.model_validate({}), block_tokens)

    def ids(request: Any) -> Sized:
        joined = RequestChain(chains, bytes(16), request).ids(request.num_tokens) or b""
        return range(0, len(joined), 16)

    return ids


def _vllm(block_tokens: int, algorithm: str) -> Hasher:
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

    function = get_hash_fn_by_name(algorithm)
    init_none_hash(function)
    hasher: Hasher = get_request_block_hasher(block_tokens, function)
    return hasher


def _lmcache(block_tokens: int) -> Hasher:
    """Its connector packs the tokens, and its daemon hashes them."""
    from lmcache.v1.multiprocess.token_codec import pack_token_ids
    from lmcache.v1.multiprocess.token_hasher import TokenHasher

    hashes: Callable[[bytes], Sized] = TokenHasher(block_tokens).compute_packed_chunk_hashes
    return lambda request: hashes(pack_token_ids(request.all_token_ids[:]))


def _upstream(block_tokens: int) -> Hasher:
    """Its one module, run beside vLLM, which upstream's own environment lacks."""
    (path,) = UPSTREAM.glob("lib/*/site-packages/ucm/integration/vllm/request_hasher.py")
    spec: Any = importlib.util.spec_from_file_location("request_hasher", path)
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._layout_source_digest = lambda: "0" * 16  # a constant that only its connector can make
    config = SimpleNamespace(
        model_config=SimpleNamespace(model="model", dtype="float16"),
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
    )
    hasher: Hasher = module.RequestHasher(config, 0).make_request_block_hasher(block_tokens)
    return hasher


_HASHERS: dict[str, Callable[..., Hasher]] = {
    UCM: _ucm,
    "vLLM": _vllm,
    "LMCache": _lmcache,
    "upstream": _upstream,
}


class Hashers:
    def __init__(self) -> None:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        tokens = random.Random(0).choices(range(150_000), k=_TOKENS)
        self._request = Request("request", tokens, SamplingParams(), None)

    def time(self, name: str, block_tokens: int, *settings: str) -> float:
        hasher = _HASHERS[name](block_tokens, *settings)
        started = time.perf_counter()
        blocks = len(hasher(self._request))
        seconds = time.perf_counter() - started
        if blocks != _TOKENS // block_tokens:
            raise RuntimeError(f"{name} hashed {blocks} blocks")
        return seconds


def _figure(ours: Remote, peers: Remote, block_tokens: int, rounds: int) -> Figure:
    def trial(remote: Remote, name: str, *settings: str) -> Callable[[], float]:
        return functools.partial(remote.call, "time", name, block_tokens, *settings)

    sweep = interleave({each: trial(peers, "vLLM", each) for each in _VLLM_HASHES}, 3)
    best = min(sweep, key=lambda each: statistics.median(sweep[each]))
    trials = {
        UCM: trial(ours, UCM),
        UCM_AGAIN: trial(ours, UCM),
        "vLLM": trial(peers, "vLLM", best),
        "LMCache": trial(peers, "LMCache"),
        "upstream": trial(peers, "upstream"),
    }
    return speed_figure(
        f"Hash 128k tokens, {block_tokens} to a block",
        interleave(trials, rounds),
        least=2,
        note=f"vLLM {best}; LMCache blake3; upstream md5",
    )


def measure(options: Options) -> list[Figure]:
    with closing(Remote(OURS, Hashers)) as ours, closing(Remote(PEERS, Hashers)) as peers:
        return [_figure(ours, peers, tokens, 5 * options.rounds) for tokens in _BLOCK_TOKENS]


def _hash_media(items: int) -> float:
    """The seconds for each thousand items. An item has two blocks."""
    from ucm._ids import Extra, ExtraKind, as_words, block_ids

    tokens = as_words([0] * 32 * items)
    extras = [Extra(ExtraKind.MEDIA, b"%100d" % n, 32 * n) for n in range(items)]
    started = time.thread_time()
    block_ids(bytes(16), tokens, 16, extras=extras)
    return (time.thread_time() - started) * 1000 / items


def measure_media(options: Options) -> list[Figure]:
    sizes = {"many": 10_000, "few": 1000, "few again": 1000}
    trials = {name: functools.partial(_hash_media, items) for name, items in sizes.items()}
    many, few, again = interleave(trials, options.rounds).values()
    name = "Hash a media item among 10,000, over one among 1,000"
    return [ratio_figure(name, many, few, control=(again, few), most=1.2)]
