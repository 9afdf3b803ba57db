"""From vLLM's requests to chains of block ids."""

from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import torch

from ucm._ids import Extra, ExtraKind, as_words, block_ids, tenant_tag
from ucm._native import ID_BYTES
from ucm._settings.config import Options
from ucm.integration.vllm._identity.adapters import Adapters
from ucm.integration.vllm._identity.media import MediaDigests, name_of

_MEDIA_WAIT_SECONDS = 0.002  # enough for media that are known, which spares their request a step
ADAPTER_FIELDS = (
    "lora_dtype",
    "target_modules",
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
)


def _text(value: str) -> bytes:
    return value.encode(errors="surrogatepass")


def salt_extras(request: Any) -> list[Extra]:
    return [Extra(ExtraKind.SALT, _text(request.cache_salt))] if request.cache_salt else []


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
        self.lookahead: int = vllm_config.num_prefill_lookahead_tokens
        lora = vllm_config.lora_config
        self.adapters = Adapters(lora)
        self.adapter_mode = [getattr(lora, name, None) for name in ADAPTER_FIELDS]
        self.media = MediaDigests(vllm_config)


class RequestChain:
    """Hashes as far as it is asked to, and each block once."""

    def __init__(self, chains: Chains, namespace: bytes, request: Any) -> None:
        self._chains = chains
        self._namespace = namespace
        self._request = request
        self.tenant = tenant_tag(request.cache_salt)
        self._ids = b""
        self._adapter = chains.adapters.get(request.lora_request) if request.lora_request else None
        self.cacheable_tokens = 2**63
        # A streaming session takes back each turn's last token, which a drafter has looked at.
        if request.resumable and chains.lookahead:
            self.cacheable_tokens = request.num_prompt_tokens - chains.lookahead
        self._extras = _embedding_extras(request) + salt_extras(request)
        self._prompt_tokens = self._media_items = 0
        self._hashing: list[tuple[list[Any], Future[list[str | None]]]] = []
        self._follow_prompt()  # even if it is never asked, since vLLM may cache its media

    def ids(self, tokens: int) -> bytes | None:
        if self._request.num_prompt_tokens != self._prompt_tokens:
            self._follow_prompt()
        while self._hashing:
            items, digests = self._hashing[0]
            if not digests.done():
                return None
            for item, contents in zip(items, digests.result(), strict=True):
                self._add_media(item, contents)
            del self._hashing[0]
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

        wanted = max(0, min(tokens, self.cacheable_tokens)) // chains.block_tokens
        known = len(self._ids) // ID_BYTES
        if wanted > known:
            first, end = known * chains.block_tokens, wanted * chains.block_tokens
            self._ids += block_ids(
                self._ids[-ID_BYTES:] or self._namespace,
                as_words(self._request.all_token_ids, first, end + chains.lookahead),
                chains.block_tokens,
                first_token=first,
                extras=extras,
                lookahead=chains.lookahead,
                hash_name=chains.options.hash,
            )
        return self._ids[: wanted * ID_BYTES]

    def _follow_prompt(self) -> None:
        """A streaming session's prompt grows, and may replace some of the tokens after it."""
        self._ids = self._ids[: self._prompt_tokens // self._chains.block_tokens * ID_BYTES]
        self._prompt_tokens = self._request.num_prompt_tokens
        items = self._request.mm_features[self._media_items :]
        self._media_items += len(items)
        if self._chains.options.trust_media_uuids:
            for item in items:
                self._add_media(item, "")
        elif items:
            digests = self._chains.media.start(items)
            self._hashing.append((items, digests))
            wait([digests], _MEDIA_WAIT_SECONDS)

    def _add_media(self, item: Any, digest: str | None) -> None:
        place = item.mm_position
        if digest is None:
            self.cacheable_tokens = min(self.cacheable_tokens, place.offset)
        else:
            description = _text(repr((item.modality, name_of(item), place.length)) + digest)
            self._extras.append(Extra(ExtraKind.MEDIA, description, place.offset))
