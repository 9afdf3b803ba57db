"""How far a prefix's KV moves the next tokens, once it has been through a lossy store."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from bench.common.figures import Figure
from bench.common.options import Options
from bench.common.trials import say
from bench.sparse.prompts import load_tokenizer, texts_of
from bench.store.real_kv import load_model, prefill
from harness.server import SMALL_MODEL
from harness.workspace import temporary_workspace
from ucm._core import Blocks, Element, Layout, Memory, ShardShape, Store
from ucm._settings.store import native_settings

_MODELS = (SMALL_MODEL, "EleutherAI/pythia-160m", "openai-community/gpt2")
_PREFIX_TOKENS, _SCORED_TOKENS, _COPIED_FROM = 896, 64, 300
_BLOCK_TOKENS, _RECORD_BLOCKS = 16, 8
_BF16_PREFILL, _FP8 = "a prefill in bf16", "fp8 KV"
_MUST_BEAT = {"int8": _BF16_PREFILL, "k6v4": _FP8}


def _through_a_store(kv: Any, codec: str) -> Any:
    """In pages as vLLM has them on a GPU."""
    layers, heads, _, channels = kv.shape
    pages = kv.bfloat16().unflatten(2, (-1, _BLOCK_TOKENS)).permute(2, 0, 1, 3, 4).contiguous()
    page_bytes = pages[0, 0].nbytes
    shape = ShardShape(Element.BF16, heads, channels, channels // 2)
    layout = Layout([[page_bytes]] * layers, record_blocks=_RECORD_BLOCKS, shapes=[shape] * layers)
    blocks = Blocks(os.urandom(16 * len(pages)))
    starts = pages.data_ptr() + page_bytes * np.arange(len(pages) * layers, dtype=np.uint64)
    with temporary_workspace() as workspace:
        config = workspace.store_config(store_pipeline="Posix", compression=codec)
        with closing(Store(native_settings(config))) as store:
            store.dump(layout, blocks, Memory(starts)).finish()
            pages.zero_()
            store.load(layout, blocks, Memory(starts)).finish()
    return pages.permute(1, 2, 0, 3, 4).flatten(2, 3).float()


def _log_probabilities(model: Any, kv: Any, continuations: list[list[int]]) -> Any:
    import torch
    import transformers

    library: Any = transformers
    cache = library.DynamicCache()
    for number, layer in enumerate(kv):
        cache.update(*layer.expand(len(continuations), -1, -1, -1).chunk(2, -1), number)
    with torch.no_grad():
        logits = model(torch.tensor(continuations), past_key_values=cache).logits
    return logits.flatten(0, 1).double().log_softmax(-1)


def _figures(name: str, texts: list[str]) -> Iterator[Figure]:
    import torch

    say(name)
    model, in_bf16, tokenizer = load_model(name), load_model(name, "bfloat16"), load_tokenizer(name)
    divergences: dict[str, list[float]] = defaultdict(list)
    for text in texts:
        tokens = tokenizer(text[: 10 * _PREFIX_TOKENS]).input_ids
        prefix = tokens[:_PREFIX_TOKENS]
        fed = [tokens[start : start + _SCORED_TOKENS] for start in (_PREFIX_TOKENS, _COPIED_FROM)]
        kv = prefill(model, prefix)
        exact = _log_probabilities(model, kv, fed)
        variants = {
            _BF16_PREFILL: prefill(in_bf16, prefix).float(),
            _FP8: kv.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
            **{codec: _through_a_store(kv, codec) for codec in ("lossless", *_MUST_BEAT)},
        }
        for kind, changed in variants.items():
            moved = _log_probabilities(model, changed, fed)
            divergences[kind] += (exact.exp() * (exact - moved)).sum(-1).tolist()
    means = {kind: 1000 * float(np.mean(each)) for kind, each in divergences.items()}
    for kind, mean in means.items():
        rival = _MUST_BEAT.get(kind)
        yield Figure(
            f"KL in thousandths of a nat, {name.partition('/')[2]}, {kind}",
            f"{mean:.3g}",
            target=f"< {rival}" if rival else "",
            met=mean < means[rival] if rival else None,
            detail=f"at most {1000 * max(divergences[kind]):.3g}, n={len(divergences[kind])}",
        )


def measure(options: Options) -> list[Figure]:
    return [figure for name in _MODELS for figure in _figures(name, texts_of(options))]
