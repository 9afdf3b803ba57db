"""Models that no CPU kernel runs, with the cache specs that vLLM's own layer classes give.

Each class is asked with a stand-in for its instance. Heads, windows and blocks are made smaller.
"""

import pkgutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from tests.scheduler.engine import Engine
from tests.scheduler.models import CHECKPOINTED, Layer, cache_spec

BLOCK = 16


def layer_of(place, layer, **fields):
    def spec_of(config):
        kind = pkgutil.resolve_name(f"vllm.{place}")
        given = {"cache_config": config.cache_config, "dtype": torch.bfloat16, **fields}
        stand_in = type("StandIn", (kind,), dict.fromkeys(kind.__abstractmethods__) | given)
        return object.__new__(stand_in).get_kv_cache_config(config)

    return replace(layer, spec_of=spec_of)


def compressed(ratio, **more):
    return Layer(block=BLOCK, compression=ratio, **more)


def ring(ratio, **more):
    return Layer("ring", compression=ratio, **more)


def deepseek_v41(*, replays):
    window = layer_of(
        "v1.attention.backends.mla.sparse_swa:DeepseekV4SWACache",
        Layer("window", 8, 8, latent=True, is_replayed=replays),
        block_size=8,
        head_dim=32,
        window_size=8,
        bounded_replay=replays,
    )
    pages = layer_of(
        "models.deepseek_v41.attention:DeepseekV4Attention",
        compressed(2, latent=True),
        is_kv_source=True,
        kv_cache_dtype="auto",
        kv_cache_torch_dtype=torch.bfloat16,
        head_dim=32,
        compress_ratio=2,
    )
    indexer = layer_of(
        "models.deepseek_v41.attention:DeepseekV4IndexerCache",
        compressed(2, latent=True),
        head_dim=8,
        compress_ratio=2,
        sparse_logits=False,
    )
    open_entry = layer_of(
        "models.deepseek_v41.compressor:CompressorStateCache",
        ring(2, latent=True),
        block_size=8,
        state_dim=16,
        dtype=torch.float32,
    )
    return [window, pages, indexer, open_entry] * 2


def glm_5_next():
    sizes = {"head_dim": 8, "_index_kpool": 4}
    place = "models.glm5next.common.attention"
    indexer = layer_of(f"{place}:Glm5NextIndexerCache", compressed(4, latent=True), **sizes)
    tail = layer_of(f"{place}:Glm5NextTailCache", ring(4), **sizes)
    latent = Layer(block=BLOCK, latent=True, page={"head_size": 16, "head_size_v": 0})
    return [replace(CHECKPOINTED, block=BLOCK), latent, indexer, tail] * 2


def qwen_4():
    sizes = {"head_size": 8, "compress_ratio": 4}
    place = "models.qwen4_exp.common.qsa_indexer"
    keys = layer_of(f"{place}:QSACompressedKeyCache", compressed(4, latent=True), **sizes)
    raw = layer_of(f"{place}:QSARawKeyCache", ring(4), **sizes)
    return [replace(CHECKPOINTED, block=BLOCK), Layer(block=BLOCK), keys, raw] * 2


def step_5():
    pages = Layer(block=BLOCK, page={"head_size": 128, "head_size_v": 128})
    main = SimpleNamespace(get_kv_cache_config=partial(cache_spec, pages))
    place = "models.step5.common"
    summaries = layer_of(
        f"{place}.sparse_summary_cache:Step5SparseSummaryCacheLayer", compressed(8, latent=True)
    )
    tail = layer_of(
        f"{place}.csa_tail_ring:Step5CSATailRing",
        ring(8),
        _static_forward_context={"main": main},
        main_layer_name="main",
        required_rows=7,
    )
    return [pages, summaries, tail] * 2


MODELS = {
    "DeepSeek-V4.1": deepseek_v41(replays=True),
    "DeepSeek-V4.1 without replay": deepseek_v41(replays=False),
    "GLM-5-Next": glm_5_next(),
    "Qwen4": qwen_4(),
    "Step5": step_5(),
}


class PackedEngine(Engine):
    """Their back ends pack pages of unequal sizes into one block."""

    block, layouts, models = BLOCK, ("BLHNC",), MODELS
