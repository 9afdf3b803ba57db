"""Switches on drafts from stored answers, which `drafting` then gives the engine."""

from typing import Any

from ucm._errors import BadInputError
from ucm.integration.vllm._engine import compat

KEY = "ucm_drafts"  # in a request's extra_args: answers' tokens, each after DRAFT_START
MAX_TOKENS = 16384
_SCHEDULER = "ucm.integration.vllm._serving.drafting.DraftingScheduler"
_PROPOSER = "ucm.integration.vllm._serving.drafting.OwnTokensProposer"
_SPECULATION_FLAGS = ("speculative_config", "spec_method", "spec_model", "spec_tokens")


def switch_on(engine_args: Any, tokens: int) -> None:
    if engine_args.scheduler_cls == _SCHEDULER:
        return
    if not compat.scheduler_carries_drafts():
        raise BadInputError(
            "enable_drafts needs a vLLM whose scheduler carries drafts, as 0.31 to 0.33 have: "
            "turn it off"
        )
    for flag in (*_SPECULATION_FLAGS, "scheduler_cls", "async_scheduling"):
        if getattr(engine_args, flag, None):
            raise BadInputError(f"enable_drafts does not go with vLLM's {flag}: remove one of them")
    engine_args.scheduler_cls = _SCHEDULER
    engine_args.async_scheduling = False
    engine_args.speculative_config = {
        "method": "custom_class",
        "model": _PROPOSER,
        "num_speculative_tokens": tokens,
    }


def check_on(vllm_config: Any) -> None:
    if vllm_config.scheduler_config.scheduler_cls != _SCHEDULER:
        raise BadInputError(
            "enable_drafts needs an engine that was started for it: give the handler none"
        )
