"""The request layer for a program that runs the engine itself."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from pydantic import Field

from ucm._errors import BadInputError
from ucm._settings.serving import MAX_SECONDS, Seconds, ServingSettings
from ucm.serving._answers import Answers, load_models
from ucm.serving._collector import CacheRequestOutputCollector
from ucm.serving._manager import CacheRequestManager
from ucm.serving._outputs import RequestOutput, Step, join
from ucm.serving._policy import parse_cache_control, policy_of
from ucm.serving._processor import CacheOutputProcessor
from ucm.serving._question import check_texts
from ucm.serving._requests import Priority, RequestCancelledError

_Collector = CacheRequestOutputCollector[Step]


class HandlerConfig(ServingSettings):
    model: str | None = None
    engine_args: dict[str, Any] = Field(default_factory=dict)  # for vLLM's AsyncEngineArgs
    request_timeout: Seconds | None = 300
    result_ttl_seconds: Seconds = 300


def _check_request(priority: object, timeout: object) -> None:
    if priority not in list(Priority):
        raise BadInputError(f"priority is {priority!r:.60}: give a Priority, such as Priority.HIGH")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < MAX_SECONDS):
        raise BadInputError(f"timeout is {timeout!r:.60}: give a number of seconds above 0")


async def _read(collector: _Collector, prompt: Any, kind: str) -> AsyncIterator[RequestOutput]:
    """`kind` names one of vLLM's RequestOutputKind."""
    steps: list[Step] = []
    finished = False
    while not finished:
        outputs = await collector.get()
        steps += outputs.chunks
        finished = outputs.finished
        if finished:
            collector.close()  # a caller that breaks out of its loop now never resumes this one
        if finished or kind != "FINAL_ONLY":
            step = join(steps)
            steps = [] if kind == "DELTA" else [join([step])]
            yield RequestOutput(
                collector.request_id,
                prompt,
                step.outputs,
                finished,
                collector.metrics,
                step.prompt_logprobs,
            )


class NLPEnhancedVLLMHandler:
    """A queue and an answer cache before vLLM's AsyncLLM. Use it from one event loop.

    It starts an engine of its own, unless it is given one, which it then leaves running.
    """

    def __init__(self, config: HandlerConfig | Mapping[str, Any], engine: Any = None) -> None:
        if not isinstance(config, HandlerConfig | Mapping):
            raise BadInputError(f"config is {config!r:.60}: give HandlerConfig(model=...)")
        self.config = config if isinstance(config, HandlerConfig) else HandlerConfig(**config)
        self.vllm_engine: Any = engine
        self.output_processor = CacheOutputProcessor()
        self.request_manager_v2 = CacheRequestManager(self.config, self.output_processor)
        self._owns_engine = engine is None
        self._start_stop_lock = asyncio.Lock()
        self._unclaimed: dict[str, tuple[_Collector, Any]] = {}

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        from ucm.integration.vllm._serving import served_model

        async with self._start_stop_lock:
            if self.request_manager_v2.is_running:
                return
            await asyncio.to_thread(load_models, self.config)
            if self._owns_engine:
                config = self.config
                self.vllm_engine = served_model.start_engine(
                    config.model, config.engine_args, config
                )
            try:
                model = await asyncio.to_thread(
                    served_model.ServedModel, self.vllm_engine, self.config
                )
                self._model, self._answers = model, Answers(self.config, model)
            except BaseException:
                self._stop_engine()
                raise
            self.request_manager_v2._start(self._answers, model.max_running, model.publish_metrics)

    async def stop(self) -> None:
        """Requests that have not ended raise RequestCancelledError."""
        async with self._start_stop_lock:
            await self.request_manager_v2._stop()
            self._stop_engine()

    async def add_request_v2(
        self,
        prompt: Any,
        sampling_params: Any = None,
        priority: Priority = Priority.NORMAL,
        **options: Any,
    ) -> AsyncIterator[RequestOutput]:
        """Streams the outputs, and takes `add_request`'s options. Leaving early cancels."""
        collector, kind = await self._submit(prompt, sampling_params, priority, **options)
        with contextlib.closing(collector):
            async for output in _read(collector, prompt, kind):
                yield output

    async def add_request(
        self,
        prompt: Any,
        sampling_params: Any = None,
        priority: Priority = Priority.NORMAL,
        *,
        timeout: float | None = None,
        tenant: str = "",
        cache_control: str = "",
        lora_request: Any = None,
    ) -> str:
        """Returns an id for `get_result` and `cancel`."""
        collector, _ = await self._submit(
            prompt,
            sampling_params,
            priority,
            timeout=timeout,
            tenant=tenant,
            cache_control=cache_control,
            lora_request=lora_request,
        )
        self._unclaimed[collector.request_id] = collector, prompt
        self._forget_if_stale(collector.request_id)
        return collector.request_id

    async def get_result(self, request_id: str) -> RequestOutput:
        """Once for each request. Cancelling the wait cancels the request."""
        if request_id not in self._unclaimed:
            raise KeyError(
                f"request {request_id!r:.60} is unknown: a result can be taken once, and only "
                "within result_ttl_seconds of its end"
            )
        collector, prompt = self._unclaimed.pop(request_id)
        with contextlib.closing(collector):
            (result,) = [output async for output in _read(collector, prompt, "FINAL_ONLY")]
        return result

    def cancel(self, request_id: str) -> bool:
        """False if the request is unknown or has ended."""
        return self.request_manager_v2.cancel(request_id)

    async def delete(self, entry_id: str, *, tenant: str = "") -> bool:
        """False if the tenant has no such entry."""
        self._check_running(entry_id=entry_id, tenant=tenant)
        return bool(await self._answers.delete(tenant, entry_id))

    async def delete_tenant(self, tenant: str) -> int:
        """Returns how many entries it had."""
        self._check_running(tenant=tenant)
        return await self._answers.delete(tenant, None)

    def _check_running(self, **texts: object) -> None:
        if not self.request_manager_v2.is_running:
            raise RequestCancelledError("the handler is not running: await start() first")
        check_texts(**texts)

    async def _submit(
        self,
        prompt: Any,
        params: Any,
        priority: Priority,
        *,
        timeout: float | None = None,
        tenant: str = "",
        cache_control: str = "",
        lora_request: Any = None,
    ) -> tuple[_Collector, str]:
        self._check_running(tenant=tenant, cache_control=cache_control)
        _check_request(priority, timeout)
        from vllm import SamplingParams

        from ucm.integration.vllm._engine.transfer_params import forbids_saving
        from ucm.serving._generation import Generation, question_of

        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise BadInputError(f"sampling_params is {params!r:.60}: give vLLM's SamplingParams")
        directives = parse_cache_control(cache_control)
        if forbids_saving(params.extra_args):
            directives["no-store"] = True
        policy = policy_of(
            self.config,
            directives,
            is_greedy=params.temperature == 0,
            is_seeded=params.seed is not None,
        )
        job = Generation(self.vllm_engine, prompt, params, lora_request, policy, tenant)
        model = await self._model.identity(lora_request)
        job.question = question_of(job.prompt, job.params, tenant, model)
        collector = await self.request_manager_v2._submit(job, Priority(priority), timeout)
        return collector, params.output_kind.name

    def _forget_if_stale(self, request_id: str) -> None:
        if request_id not in self._unclaimed:
            return
        collector, now = self._unclaimed[request_id][0], time.monotonic()
        left = (collector._context.ended_at or now) + self.config.result_ttl_seconds - now
        if left > 0:
            asyncio.get_running_loop().call_later(left, self._forget_if_stale, request_id)
        else:
            del self._unclaimed[request_id]
            collector.close()

    def _stop_engine(self) -> None:
        if self._owns_engine and self.vllm_engine:
            self.vllm_engine.shutdown()
            self.vllm_engine = None
