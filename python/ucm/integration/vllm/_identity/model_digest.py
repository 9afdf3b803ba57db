"""The digest of an engine's weights, computed beside its start-up."""

import functools
import re
import time
from concurrent.futures import Future, wait
from typing import Any

from ucm._background import in_background
from ucm._settings.config import Options
from ucm._weights.file_digests import ModelFile, UnknownContentError, bytes_to_hash, digest_files
from ucm._weights.model_files import draft_files, model_files
from ucm.integration.vllm._identity.sources import source_of
from ucm.logger import init_logger

logger = init_logger(__name__)

# So little takes a tenth of a second, so the long wait only bounds a mount or a hub that hangs.
_LITTLE_BYTES, _WAIT_FOR_LITTLE = 64 << 20, 30.0
_WAIT_FOR_MORE = 1.0


def started_at_ns(vllm_config: Any) -> int:
    """vLLM names an instance by the time at which it was configured, before it read any weights.
    It may append a data-parallel rank, and renames an engine that has started."""
    name = re.match(r"\d{19}", vllm_config.instance_id)
    return int(name[0]) if name else 2**63


def draft_model(vllm_config: Any) -> Any:
    """For drafters without a model of their own, vLLM gives the target's config."""
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    return None if draft is None or draft is vllm_config.model_config else draft


def _files_by_model(vllm_config: Any) -> list[list[ModelFile]]:
    loading = vllm_config.load_config
    target = source_of(vllm_config.model_config, loading, vllm_config.parallel_config)
    models = [model_files(target)]
    if draft := draft_model(vllm_config):
        drafting = vllm_config.speculative_config
        loading = drafting.draft_load_config or loading
        models.append(draft_files(source_of(draft, loading, drafting.draft_parallel_config)))
    return models


def _digest(models: list[list[ModelFile]], started_ns: int) -> bytes:
    try:
        return b"".join(digest_files(files, started_ns) for files in models)
    except UnknownContentError as error:
        raise _unnamed(error) from None


def _unnamed(error: Exception) -> UnknownContentError:
    return UnknownContentError(f"{error}, and weights_id is not set")


def start_hashing(vllm_config: Any, options: Options) -> None:
    """Once the workers have read the weights, this does the work of `weights_digest` ahead of it.
    It neither blocks nor raises: `weights_digest` meets any error again."""
    if vllm_config.weight_transfer_config is None and not options.weights_id:
        started_ns = started_at_ns(vllm_config)
        in_background(lambda: _digest(_files_by_model(vllm_config), started_ns))


def digest_here(vllm_config: Any) -> Future[bytes]:
    """Of this host's files, to compare with other hosts'. Empty if there is none."""

    def digest() -> bytes:
        try:
            return _digest(_files_by_model(vllm_config), started_at_ns(vllm_config))
        except Exception as error:
            logger.warning("the weights on this host cannot be hashed: %s", error)
            return b""

    return in_background(digest)


def weights_digest(vllm_config: Any, options: Options, meanwhile: str) -> Future[bytes]:
    """It is done on return unless much is left to hash. An error says why there is no digest."""
    future: Future[bytes] = Future()
    if vllm_config.weight_transfer_config is not None:
        future.set_exception(UnknownContentError("weight transfer is configured"))
    elif options.weights_id:
        future.set_result(b"named " + options.weights_id.encode(errors="surrogatepass"))
    else:
        try:
            return _hash_and_wait_briefly(vllm_config, meanwhile)
        except Exception as error:  # no model's files, however odd, may stop the engine
            future.set_exception(_unnamed(error))
    return future


def _hash_and_wait_briefly(vllm_config: Any, meanwhile: str) -> Future[bytes]:
    began = time.monotonic()
    models = _files_by_model(vllm_config)
    left = bytes_to_hash(file for files in models for file in files)
    future = in_background(functools.partial(_digest, models, started_at_ns(vllm_config)))
    if not wait([future], _WAIT_FOR_LITTLE if left <= _LITTLE_BYTES else _WAIT_FOR_MORE).done:
        logger.info(
            "Hashing %.1f GiB of weights in the background; until then %s", left / 2**30, meanwhile
        )
        future.add_done_callback(
            lambda _: logger.info(
                "Hashing the weights ended after %.0f s", time.monotonic() - began
            )
        )
    return future
