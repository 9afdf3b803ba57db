"""From vLLM's requests to chains of block ids."""

import re
from typing import Any

import numpy as np
import torch
import vllm.envs

from ucm._config import Options
from ucm._ids import Extra, ExtraKind, block_ids
from ucm._native import ID_BYTES
from ucm.integration.vllm._adapters import Adapters
from ucm.integration.vllm._namespace import started_at_ns

# vLLM passes a client's own name for a media item on in place of its hash.
_CONTENT_HASH = re.compile("[0-9a-f]{64}|[0-9a-f]{128}")


def _text(value: str) -> bytes:
    return value.encode(errors="surrogatepass")


def _embedding_extras(request: Any) -> list[Extra]:
    if request.prompt_embeds is None:
        return []
    rows = request.prompt_embeds.detach().cpu().contiguous()
    extras = [
        Extra(ExtraKind.EMBEDDINGS, _text(str(rows.dtype))),
        Extra(ExtraKind.EMBEDDINGS, rows.view(torch.uint8).reshape(len(rows), -1).numpy()),
    ]
    if request.prompt_is_token_ids is not None:
        mask = np.array(request.prompt_is_token_ids, np.uint8)
        extras.append(Extra(ExtraKind.TOKEN_MASK, mask[:, None]))
    return extras


class Chains:
    """Makes each request's chain, with what all of an engine's requests share."""

    def __init__(self, vllm_config: Any, options: Options, block_tokens: int) -> None:
        self.options = options
        self.block_tokens = block_tokens
        self.lookahead: int = getattr(vllm_config, "num_prefill_lookahead_tokens", 0)
        self.adapters = Adapters(started_at_ns(vllm_config))
        lora = vllm_config.lora_config
        # A worker then takes new weights under a running request, and the scheduler is not told.
        self.adapters_can_be_swapped = (
            vllm.envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING and not options.static_weights
        )
        self.adapter_mode = [
            getattr(lora, name, None)
            for name in ("lora_dtype", "target_modules", "enable_tower_connector_lora")
        ]


class RequestChain:
    """Hashes as far as it is asked to, and each block once."""

    def __init__(self, chains: Chains, namespace: bytes, request: Any) -> None:
        self._chains = chains
        self._namespace = namespace
        self._request = request
        self._ids = b""
        self._adapter = chains.adapters.get(request.lora_request) if request.lora_request else None
        # A streaming session may take tokens back.
        in_doubt = request.resumable or (self._adapter and chains.adapters_can_be_swapped)
        self._cacheable_tokens = 0 if in_doubt else 2**63
        self._extras = _embedding_extras(request)
        if request.cache_salt:
            self._extras.append(Extra(ExtraKind.SALT, _text(request.cache_salt)))
        for item in request.mm_features:
            self._add_media(item)

    def ids(self, tokens: int) -> bytes | None:
        chains, extras = self._chains, self._extras
        if self._adapter:
            digest = self._adapter.digest()
            if not digest:
                return digest
            mode = (
                *chains.adapter_mode,
                getattr(self._request.lora_request, "is_3d_lora_weight", False),
            )
            extras = [*extras, Extra(ExtraKind.ADAPTER, digest + _text(repr(mode)))]

        wanted = min(tokens, self._cacheable_tokens) // chains.block_tokens
        known = len(self._ids) // ID_BYTES
        if wanted > known:
            first, end = known * chains.block_tokens, wanted * chains.block_tokens
            self._ids += block_ids(
                self._ids[-ID_BYTES:] or self._namespace,
                self._request.all_token_ids[first : end + chains.lookahead],
                chains.block_tokens,
                first_token=first,
                extras=extras,
                lookahead=chains.lookahead,
                hash_name=chains.options.hash,
            )
        return self._ids[: wanted * ID_BYTES]

    def _add_media(self, item: Any) -> None:
        place = item.mm_position
        name = item.mm_hash or item.identifier
        if self._chains.options.trust_media_uuids or _CONTENT_HASH.fullmatch(name):
            description = _text(repr((item.modality, name, place.length)))
            self._extras.append(Extra(ExtraKind.MEDIA, description, place.offset))
        else:
            self._cacheable_tokens = min(self._cacheable_tokens, place.offset)
