"""What the handler gives its callers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass
class RequestOutput:
    request_id: str
    prompt: Any
    outputs: list[Any]  # vLLM's CompletionOutput, by index
    finished: bool
    metrics: dict[str, Any] = field(default_factory=dict)
    prompt_logprobs: Any = None


@dataclass(frozen=True)
class Step:
    """What the engine added to a request's outputs."""

    outputs: list[Any]
    prompt_logprobs: Any = None


def _joined(parts: Sequence[Any]) -> Any:
    has_logprobs = any(part.logprobs is not None for part in parts)
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        token_ids=[token for part in parts for token in part.token_ids],
        logprobs=[each for part in parts for each in part.logprobs or ()] if has_logprobs else None,
    )


def join(steps: Sequence[Step]) -> Step:
    """Into new objects, since requests share the steps."""
    by_index: dict[int, list[Any]] = {}
    for step in steps:
        for output in step.outputs:
            by_index.setdefault(output.index, []).append(output)
    prompt_logprobs = next((step.prompt_logprobs for step in steps if step.prompt_logprobs), None)
    return Step([_joined(by_index[index]) for index in sorted(by_index)], prompt_logprobs)
