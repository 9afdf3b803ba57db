"""A request queue and an answer cache above vLLM. docs/reference/request-layer.md is the manual."""

from ucm._settings.serving import Features
from ucm.serving._answer_cache import AnswerCache
from ucm.serving._collector import CacheRequestOutputCollector
from ucm.serving._handler import HandlerConfig, NLPEnhancedVLLMHandler
from ucm.serving._index import Hit
from ucm.serving._manager import CacheRequestManager
from ucm.serving._outputs import RequestOutput
from ucm.serving._processor import CacheOutputProcessor
from ucm.serving._requests import (
    Priority,
    QueueFullError,
    RequestCancelledError,
    RequestState,
    RequestTimeoutError,
)

__all__ = [
    "AnswerCache",
    "CacheOutputProcessor",
    "CacheRequestManager",
    "CacheRequestOutputCollector",
    "Features",
    "HandlerConfig",
    "Hit",
    "NLPEnhancedVLLMHandler",
    "Priority",
    "QueueFullError",
    "RequestCancelledError",
    "RequestOutput",
    "RequestState",
    "RequestTimeoutError",
]
