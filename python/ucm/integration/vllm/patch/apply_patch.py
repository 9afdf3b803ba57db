"""Upstream's ways to patch vLLM. No program needs them, because the connector applies what its
settings need. They do early the part that needs no engine, and change no engine's behaviour."""

import importlib.abc
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ucm._vllm_versions import TESTED_VERSIONS
from ucm.integration.vllm import plugin
from ucm.integration.vllm._patches import worker_steps

__all__ = [
    "apply_all_patches",
    "ensure_patches_applied",
    "get_supported_versions",
    "get_vllm_version",
    "install_import_hook",
]


def get_vllm_version() -> str | None:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


def get_supported_versions() -> list[str]:
    return list(TESTED_VERSIONS)


def apply_all_patches() -> None:
    """Registers the connectors' names, and wraps the workers' step. It may be called again."""
    plugin.register()
    worker_steps.wrap()


ensure_patches_applied = apply_all_patches


class _Hook(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != worker_steps.MODULE:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                apply_all_patches()

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def install_import_hook() -> None:
    """Has `apply_all_patches` called once vLLM imports its worker. It imports nothing of vLLM."""
    if worker_steps.MODULE in sys.modules:
        apply_all_patches()
    elif not any(isinstance(finder, _Hook) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Hook())
