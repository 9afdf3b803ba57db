"""From vLLM's requests to chains of block ids."""

import re
from typing import Any

import numpy as np
import torch

from ucm._config import Options
from ucm._ids import Extra, ExtraKind, as_words, block_ids
from ucm._native import ID_BYTES
from ucm._rate_limit import warn_limited
from ucm.integration.vllm._adapters import Adapters
from ucm.logger import init_logger

logger = init_logger(__name__)

# vLLM passes a client's own name for a media item on in place of its hash.
_CONTENT_HASH = re.compile("[0-9a-f]{64}|[0-9a-f]{128}")
_ADAPTER_FIELDS = (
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


def _numbers_media(vllm_config: Any) -> bool:
    """With no cache of its own, vLLM names media by a count that starts again with each run. Mixed
    with processor options, such a name looks like a hash."""
    media = vllm_config.model_config.multimodal_config
    has_no_processor_cache = media is not None and media.mm_processor_cache_gb == 0
    return has_no_processor_cache and not vllm_config.cache_config.enable_prefix_caching


class Chains:
    """Makes each request's chain, with what all of an engine's requests share."""

    def __init__(self, vllm_config: Any, options: Options, block_tokens: int) -> None:
        self.options = options
        self.block_tokens = block_tokens
        self.lookahead: int = vllm_config.num_prefill_lookahead_tokens
        lora = vllm_config.lora_config
        self.adapters = Adapters(lora)
        self.adapter_mode = [getattr(lora, name, None) for name in _ADAPTER_FIELDS]
        self._media_are_numbered = _numbers_media(vllm_config)

    def names_contents(self, media_name: str) -> bool:
        if self._media_are_numbered:
            warn_limited(
                logger,
                "media are not cached, because vLLM does not hash them: start it with "
                "--enable-prefix-caching or with --mm-processor-cache-gb above 0",
            )
            return False
        return self.options.trust_media_uuids or bool(_CONTENT_HASH.fullmatch(media_name))


class RequestChain:
    """Hashes as far as it is asked to, and each block once."""

    def __init__(self, chains: Chains, namespace: bytes, request: Any) -> None:
        self._chains = chains
        self._namespace = namespace
        self._request = request
        self._ids = b""
        self._adapter = chains.adapters.get(request.lora_request) if request.lora_request else None
        self._cacheable_tokens = 2**63
        # A streaming session takes back each turn's last token, which a drafter has looked at.
        if request.resumable and chains.lookahead:
            self._cacheable_tokens = request.num_prompt_tokens - chains.lookahead
        self._extras = _embedding_extras(request) + salt_extras(request)
        self._prompt_tokens = self._media_items = 0

    def ids(self, tokens: int) -> bytes | None:
        if self._request.num_prompt_tokens != self._prompt_tokens:
            self._follow_prompt()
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

        wanted = max(0, min(tokens, self._cacheable_tokens)) // chains.block_tokens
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
        for item in self._request.mm_features[self._media_items :]:
            self._add_media(item)
        self._media_items = len(self._request.mm_features)

    def _add_media(self, item: Any) -> None:
        place = item.mm_position
        name = item.mm_hash or item.identifier
        if self._chains.names_contents(name):
            description = _text(repr((item.modality, name, place.length)))
            self._extras.append(Extra(ExtraKind.MEDIA, description, place.offset))
        else:
            self._cacheable_tokens = min(self._cacheable_tokens, place.offset)
