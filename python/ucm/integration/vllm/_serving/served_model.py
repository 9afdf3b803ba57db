"""What the request layer knows of the engine that answers it."""

import asyncio
import copy
import dataclasses
import json
import os
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import vllm

from ucm import _native
from ucm._background import after
from ucm._errors import BadInputError
from ucm._ids import namespace
from ucm._inspection.descriptions import as_json, pick
from ucm._metrics import registry
from ucm._rate_limit import warn_limited
from ucm._settings.config import FILE_KEY, read_config
from ucm._settings.serving import ServingSettings
from ucm._settings.sparse.choice import KEY as SPARSE_KEY
from ucm._settings.store import lossy_codec
from ucm._weights.remote_code import with_imports
from ucm.integration.vllm._connector import connector_stats
from ucm.integration.vllm._engine import compat
from ucm.integration.vllm._engine.transfer_config import ucm_settings
from ucm.integration.vllm._identity import model_digest, namespaces
from ucm.integration.vllm._serving import drafts
from ucm.integration.vllm._serving.served_adapters import ServedAdapters
from ucm.integration.vllm._serving.served_requests import ParsedRequest, parse_request
from ucm.integration.vllm._serving.served_weights import ServedWeights
from ucm.logger import init_logger

logger = init_logger(__name__)

_MODEL_FIELDS = ("max_model_len", "logprobs_mode", "logits_processors", "tokenizer_mode")
_ENGINE_FIELDS = ("structured_outputs_config", "reasoning_config", "watermark_config")
_TOKENIZER_FIELDS = ("chat_template", "bos_token_id", "eos_token_id", "truncation_side")
_FLAGS_WITHOUT_EFFECT = {"lora_modules", "max_log_len", "enable_log_outputs", "enable_log_deltas"}
_JUDGE = """\
First question: {}
Second question: {}
Do both ask exactly the same, so that one answer serves both? Answer Yes or No."""


def start_engine(model: str | None, arguments: Mapping[str, Any], settings: ServingSettings) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    if not (model := model or arguments.get("model")):
        raise BadInputError("the config has no model: name one, or give the handler an engine")
    try:
        engine_args = AsyncEngineArgs(**{**arguments, "model": model})
    except TypeError as error:
        raise BadInputError(f"engine_args must be those of vLLM: {error}") from None
    if settings.features.enable_drafts:
        drafts.switch_on(engine_args, settings.draft_tokens)
    return AsyncLLM.from_engine_args(engine_args)


def _server_flags(arguments: Any) -> dict[str, Any]:
    """Those that shape a prompt or a reply, such as templates and parsers."""
    fields = dataclasses.fields(compat.frontend_arguments())
    names = {each.name for each in fields} - _FLAGS_WITHOUT_EFFECT
    flags = pick(arguments, names)
    for name in ("chat_template", "tool_parser_plugin"):
        if isinstance(flags.get(name), str) and os.path.isfile(flags[name]):
            flags[name] = Path(flags[name]).read_text(errors="replace")
    return flags


def _rules_of(tokenizer: Any) -> bytes:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        of_a_call = {"truncation": None, "padding": None}
        return json.dumps(json.loads(backend.to_str()) | of_a_call, sort_keys=True).encode()
    return json.dumps(sorted(tokenizer.get_vocab().items()) if tokenizer else None).encode()


def _code_of(tokenizer: Any) -> dict[str, bytes]:
    """Its remote code, which shapes no KV and so is not in the weights' digest."""
    code = {}
    for name in {kind.__module__ for kind in type(tokenizer).__mro__}:
        if name.startswith("transformers_modules."):
            module = Path(str(sys.modules[name].__file__))
            for each in with_imports(module.parent, module.stem):
                code[f"code {each}"] = (module.parent / each).read_bytes()
    return code


class ServedModel:
    """Making one blocks briefly. Large weights are hashed in the background."""

    def __init__(self, engine: Any, settings: ServingSettings, state: Any = None) -> None:
        config = engine.vllm_config
        if settings.features.enable_drafts:
            drafts.check_on(config)
        self._engine, self._state, self._settings = engine, state, settings
        given = ucm_settings(config.kv_transfer_config)
        self._ucm = read_config({FILE_KEY: None} if given is None else given)
        self._exporter = connector_stats.exporter_for(config, self._ucm)
        self._worker_id = f"api-{getattr(config.parallel_config, '_api_process_rank', 0)}"
        self._adapters = ServedAdapters(model_digest.started_at_ns(config))
        # Ours alone, since a fast tokenizer fails if another thread changes its settings.
        self._tokenizer = copy.deepcopy(engine.renderer.tokenizer)
        self._tokenizer_lock = threading.Lock()
        if not self._tokenizer and (settings.features.enable_drafts or settings.verifier):
            raise BadInputError("drafts and verifiers need a tokenizer: drop skip_tokenizer_init")
        defaults = config.model_config.get_diff_sampling_param()
        self.temperature = defaults.get("temperature", 1)
        replicas = config.parallel_config.data_parallel_size
        self.max_running = config.scheduler_config.max_num_seqs * replicas
        flags = _server_flags(state.args) if state else {}
        self.always_sends_usage = bool(flags.get("enable_force_include_usage"))
        self.interruptions = 0  # grows whenever the answers under way may be cut short
        self._weights = ServedWeights(
            engine,
            is_static=self._ucm.options.static_weights,
            has_connector=given is not None,
            timeout=settings.lookup_timeout,
        )
        self._epoch = b""
        self._identities: set[bytes] = set()  # that were given out in this epoch
        self._identity = self._identify(config, {"defaults": defaults, "flags": flags})

    @classmethod
    def of_app(cls, app: Any, settings: ServingSettings) -> Self | None:
        """None for a server that generates nothing."""
        engine = getattr(app.state, "engine_client", None)
        return cls(engine, settings, app.state) if engine else None

    @property
    def is_dead(self) -> bool:
        return bool(self._engine.errored)

    def publish_metrics(self) -> None:
        self._exporter.publish(self._worker_id, registry.take())

    async def identity(self, lora_request: Any = None) -> bytes | None:
        """A digest of all that shapes answers other than the request, or None while in doubt."""
        adapter = await self._adapters.digest(lora_request) if lora_request else b""
        model = self._identity
        if model is None or not model.done() or adapter is None or not await self._check_epoch():
            return None
        identity = namespace({"model": model.result(), "adapter": adapter, "epoch": self._epoch})
        self._identities.add(identity)
        return identity

    async def still_has(self, identity: bytes) -> bool:
        """Whether the weights have stayed the same since `identity` was given out."""
        return await self._check_epoch() and identity in self._identities

    async def identity_of_name(self, name: str | None) -> bytes | None:
        models = self._state.openai_serving_models
        if adapter := models.lora_requests.get(name):
            return await self.identity(adapter)
        return await self.identity() if not name or models.is_base_model(name) else None

    async def parse(self, raw: bytes, is_chat: bool) -> ParsedRequest | None:
        """None if it cannot be told what the model would see."""
        try:
            async with asyncio.timeout(self._settings.lookup_timeout):
                return await parse_request(raw, is_chat, self._state.online_renderer, self._decode)
        except Exception as error:  # its message may quote the prompt
            cause = type(error).__name__
            warn_limited(logger, "a request is not cached: rendering it failed with %s", cause)
            return None

    def drafts_of(self, answers: Sequence[str]) -> list[int]:
        """Blocks."""
        tokens: list[int] = []
        for answer in answers:
            tokens += [_native.DRAFT_START, *self._encode(answer)[: drafts.MAX_TOKENS // 4]]
        return tokens[: drafts.MAX_TOKENS]

    async def finds_same(self, asked: str, stored: str, salt: str) -> bool:
        """Asks the model itself, for one token."""
        tokens, yes, no = await asyncio.to_thread(self._judge_prompt, asked, stored)
        params = vllm.SamplingParams(temperature=0, max_tokens=1, allowed_token_ids=[no, yes])
        params.extra_args = {"ucm_save": False}  # under this salt, no erasure would find its KV
        prompt = {"prompt_token_ids": tokens, "cache_salt": salt}
        outputs = [each async for each in self._engine.generate(prompt, params, uuid.uuid4().hex)]
        return yes != no and list(outputs[-1].outputs[0].token_ids) == [yes]

    async def _check_epoch(self) -> bool:
        epoch = await self._weights.epoch()
        if epoch is not None and epoch != self._epoch:
            self._epoch, self._identities = epoch, set()
        return epoch is not None

    def _judge_prompt(self, asked: str, stored: str) -> tuple[list[int], int, int]:
        text = _JUDGE.format(*(json.dumps(each, ensure_ascii=False) for each in (stored, asked)))
        with self._tokenizer_lock:
            chat = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": text}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        return self._encode(chat), self._encode("Yes")[0], self._encode("No")[0]

    def _encode(self, text: str) -> list[int]:
        with self._tokenizer_lock:
            return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _decode(self, tokens: list[int]) -> str:
        with self._tokenizer_lock:
            return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _identify(self, config: Any, more: dict[str, Any]) -> Future[bytes] | None:
        if config.weight_transfer_config or getattr(config.lora_config, "default_mm_loras", None):
            logger.warning("no answer is cached: with these flags the weights vary while serving")
            return None
        if getattr(config.aux_output_config, "enable_return_routed_experts", False):
            logger.warning("no answer is cached: a stream does not have its routed experts")
            return None
        facts = {
            **more,
            **pick(config, _ENGINE_FIELDS),
            **pick(config.model_config, _MODEL_FIELDS),
            **pick(self._tokenizer, _TOKENIZER_FIELDS),
            "generation": config.model_config.try_get_generation_config(),
            "vllm": compat.minor_version(),
            "kv": config.cache_config.cache_dtype,
            "sparse": self._ucm.given.get(SPARSE_KEY),
        }
        if codec := lossy_codec(self._ucm.store):
            facts["compression"] = codec
        fields = {
            "model": namespaces.describe_model(config.model_config),
            "tokenizer": _rules_of(self._tokenizer),
            "facts": as_json(facts),
            **_code_of(self._tokenizer),
        }
        weights = model_digest.weights_digest(config, self._ucm.options, "no answer is cached")

        def finish() -> bytes:
            reason = weights.exception()
            digest = namespaces.private_epoch(reason) if reason else weights.result()
            return namespace({**fields, "weights": digest})

        return after(weights, finish)
