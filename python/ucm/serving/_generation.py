"""A call of the handler, as a job on vLLM's AsyncLLM."""

import contextlib
import copy
import dataclasses
import json
import uuid
from collections.abc import Callable, Hashable
from typing import Any

from vllm.exceptions import GenerationError, VLLMClientError
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind

from ucm.integration.vllm._serving.caller import Caller
from ucm.integration.vllm._serving.drafts import KEY as DRAFTS_KEY
from ucm.serving._coalescing import JobResult
from ucm.serving._index import Hit
from ucm.serving._outputs import Step, join
from ucm.serving._policy import Policy
from ucm.serving._question import Question

_NO_EFFECT = {"output_kind", "stream_interval", "skip_clone"}
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
_STORED = ("index", "text", "token_ids", "cumulative_logprob", "finish_reason", "stop_reason")


def _fields(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        raise TypeError
    return {name: item for name, item in vars(value).items() if not name.startswith("_")}


def question_of(prompt: Any, params: Any, tenant: str, model: bytes | None) -> Question | None:
    """None for what cannot be named exactly, such as an image, and for a hand-off of KV."""
    is_about_prompt = params.prompt_logprobs is not None
    is_about_prompt |= params.prompt_logprob_token_ids is not None
    if model is None or is_about_prompt or "kv_transfer_params" in (params.extra_args or {}):
        return None
    names = (name for name in params.__struct_fields__ if not name.startswith("_"))
    context = {name: getattr(params, name) for name in names if name not in _NO_EFFECT}
    rest = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(rest, dict) or not rest.keys() <= _PROMPT_KEYS:
        return None
    rest = dict(rest)
    is_text = isinstance(rest.get("prompt"), str) and "prompt_token_ids" not in rest
    has_logprobs = params.logprobs is not None or params.logprob_token_ids
    text = rest.pop("prompt") if is_text and not has_logprobs else None
    try:
        salt = json.dumps(rest.get("cache_salt")).encode()
        described = json.dumps(["generate", rest, context], default=_fields).encode()
        tag = Caller(tenant).tag(rest.get("cache_salt"))
    except (TypeError, ValueError, RecursionError):
        return None
    return Question(tenant, model + salt, described, text, tag=tag)


def _get_answer(steps: list[Step]) -> tuple[str, bytes] | None:
    outputs = join(steps).outputs
    if any(each.finish_reason not in ("stop", "length") for each in outputs):
        return None
    if any(each.routed_experts is not None or each.sampling_mask for each in outputs):
        return None
    stored = [{name: getattr(output, name) for name in _STORED} for output in outputs]
    for entry, output in zip(stored, outputs, strict=True):
        entry["logprobs"] = output.logprobs and [
            [[token, each.logprob, each.rank, each.decoded_token] for token, each in place.items()]
            for place in output.logprobs
        ]
    return outputs[0].text, json.dumps(stored).encode()


class Generation:
    form: Hashable = None

    def __init__(
        self, engine: Any, prompt: Any, params: Any, lora_request: Any, policy: Policy, tenant: str
    ) -> None:
        # The caller may change its own while this waits, and the key would then be another's.
        if isinstance(prompt, dict):
            prompt = {
                name: [*each] if isinstance(each, list) else each for name, each in prompt.items()
            }
        self.prompt, self.params = prompt, copy.deepcopy(params)
        self._engine, self._lora_request = engine, copy.copy(lora_request)
        self.policy = policy
        self._caller = Caller(tenant, is_opted_out=not policy.may_store_kv)
        self.question: Question | None = None

    def replay(self, hit: Hit) -> list[Step]:
        stored = json.loads(hit._reply)
        for entry in stored:
            entry["logprobs"] = entry["logprobs"] and [
                {token: Logprob(*rest) for token, *rest in place} for place in entry["logprobs"]
            ]
        return [Step([CompletionOutput(**entry) for entry in stored])]

    async def generate(self, drafts: list[int], emit: Callable[[Step], None]) -> JobResult[Step]:
        params = copy.copy(self.params)
        params.output_kind = RequestOutputKind.DELTA
        self._caller.follow(self._engine)
        if drafts:
            params.extra_args = (params.extra_args or {}) | {DRAFTS_KEY: drafts}
        request_id = uuid.uuid4().hex
        stream = self._engine.generate(
            self.prompt, params, request_id, lora_request=self._lora_request
        )
        steps = []
        async with contextlib.aclosing(stream):
            async for output in stream:
                if any(each.finish_reason == "error" for each in output.outputs):
                    raise GenerationError("vLLM failed the request: its log says why")
                steps.append(Step(output.outputs, output.prompt_logprobs))
                if not output.finished:
                    emit(steps[-1])
        return JobResult(steps[-1:], lambda: _get_answer(steps))

    def may_retry(self, error: Exception) -> bool:
        cause = error.__cause__ or error
        is_callers = isinstance(cause, VLLMClientError | ValueError | TypeError)
        return not (is_callers or self._engine.errored)
