"""An API server's side of the operator's calls."""

import asyncio
import json
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMClientError

from ucm._errors import BadInputError, StoreError
from ucm.integration.vllm._connector.operator_calls import CALL, Reply
from ucm.integration.vllm._serving.caller import Caller

_SECONDS = 60  # an engine replies only between its steps


async def call_engines(state: Any, name: str, **arguments: object) -> list[Reply]:
    """One reply from each data-parallel engine of this API server."""
    if not (engine := getattr(state, "engine_client", None)):
        raise StoreError("this server has no engine")
    client = engine.engine_core
    asks = [
        client._call_utility_async(CALL, name, arguments, engine=each)
        for each in client.core_engines
    ]
    try:
        # vLLM's client fails on the reply to a call that was cancelled.
        replies = await asyncio.wait_for(asyncio.shield(asyncio.gather(*asks)), _SECONDS)
    except Exception as error:
        raise StoreError(f"an engine did not reply ({type(error).__name__}): see its log") from None
    if errors := [reply["error"] for reply in replies if "error" in reply]:
        raise BadInputError(errors[0])
    return replies


async def look_up(state: Any, raw: bytes, caller: Caller) -> Reply:
    """For the body of a chat or a completion, rendered as vLLM would for an answer."""
    try:
        request, prompt = await _render(state.online_renderer, json.loads(raw))
    except (ValueError, TypeError, RecursionError, VLLMClientError) as error:
        raise BadInputError(f"give a chat's or a completion's body: {error!s:.400}") from None
    models = state.openai_serving_models
    adapter = models.lora_requests.get(request.model)
    if request.model and not (adapter or models.is_base_model(request.model)):
        raise BadInputError(f"this server has no model {request.model!r:.100}")
    tokens, salt = list(prompt["prompt_token_ids"]), caller.salt(request.cache_salt)
    engines = await call_engines(state, "look_up", tokens=tokens, cache_salt=salt, adapter=adapter)
    tag = caller.tag(request.cache_salt).hex()
    return {"prompt_tokens": len(tokens), "tag": tag, "engines": engines}


async def _render(renderer: Any, body: Any) -> tuple[Any, Any]:
    request: Any
    if "messages" in body:
        request = ChatCompletionRequest.model_validate(body)
        outcome = await renderer.render_chat(request, skip_mm_cache=True)
        outcome = outcome[1] if isinstance(outcome, tuple) else outcome
    else:
        request = CompletionRequest.model_validate(body)
        outcome = await renderer.render_completion(request, skip_mm_cache=True)
    if not isinstance(outcome, list):
        raise ValueError(outcome.error.message)
    if [each["type"] for each in outcome] != ["token"]:
        raise ValueError("it must have one prompt, with no media or embeddings")
    return request, outcome[0]
