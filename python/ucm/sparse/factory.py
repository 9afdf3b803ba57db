import importlib
from typing import Any, ClassVar

from ucm._errors import BadInputError, unknown_key
from ucm._settings.config import config_of
from ucm._settings.sparse.choice import BLEND, REROPE
from ucm._settings.sparse.presets import PRESETS
from ucm.sparse.base import UcmSparseBase, UcmSparseRole

__all__ = ["UcmSparseFactory"]


class UcmSparseFactory:
    _methods: ClassVar[dict[str, tuple[str, str]]] = {
        **dict.fromkeys(PRESETS, ("ucm.integration.vllm._sparse.preset", "Preset")),
        BLEND: ("ucm.integration.vllm._sparse.blend.method", "Blend"),
        REROPE: ("ucm.integration.vllm._sparse.rerope", "ReRoPE"),
    }

    @classmethod
    def register_sparse_method(cls, name: str, module_path: str, class_name: str) -> None:
        """In each of vLLM's processes, as a general plug-in does. Or else name the method in
        `ucm_sparse_config` as `module:Class`."""
        if cls._methods.setdefault(name, (module_path, class_name)) != (module_path, class_name):
            raise BadInputError(f"the sparse method {name} is registered already: use another name")

    @classmethod
    def create_sparse_method(cls, config: Any, role: UcmSparseRole) -> UcmSparseBase:
        """`config` is vLLM's. Of Blend and another method, it makes the other."""
        ours = config_of(config)
        if not (chosen := ours.sparse or ours.blend):
            raise BadInputError("there is no sparse method to create: set ucm_sparse_config")
        return cls._find(chosen.name)(config, role)

    @classmethod
    def _find(cls, name: str) -> type[UcmSparseBase]:
        if name not in cls._methods and ":" not in name:
            raise unknown_key(name, cls._methods, "ucm_sparse_config")
        module, class_name = cls._methods.get(name) or name.split(":", 1)
        try:
            method = getattr(importlib.import_module(module), class_name)
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise BadInputError(
                f"cannot import the sparse method {name} ({error}): check its name and PYTHONPATH"
            ) from None
        if not (isinstance(method, type) and issubclass(method, UcmSparseBase)):
            raise BadInputError(f"the sparse method {name} must be a subclass of UcmSparseBase")
        return method
