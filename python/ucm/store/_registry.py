import importlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from ucm._errors import BadInputError
from ucm.logger import init_logger

logger = init_logger(__name__)

Base = TypeVar("Base")


class Registry(Generic[Base]):
    """Store classes by name. A class's module is imported when it is first asked for."""

    def __init__(self, base: type, built_in: dict[str, tuple[str, str]]) -> None:
        self._base = base
        self._classes = built_in  # each is a module and a class in it

    def register(self, name: str, module_path: str, class_name: str) -> None:
        if name in self._classes:
            raise BadInputError(f"a connector named {name!r} is already registered")
        self._classes[name] = (module_path, class_name)

    def __contains__(self, name: str) -> bool:
        return name in self._classes

    def find(self, name: str, module_path: str | None = None) -> type[Base]:
        if not isinstance(name, str) or not (module_path or name in self._classes):
            raise BadInputError(f"no connector is named {name!r}: use {', '.join(self._classes)}")
        module_path, class_name = (module_path, name) if module_path else self._classes[name]
        found: Any = getattr(importlib.import_module(module_path), class_name, None)
        if not (isinstance(found, type) and issubclass(found, self._base)):
            raise BadInputError(f"{module_path}.{class_name} is not a {self._base.__name__}")
        return cast(type[Base], found)

    def create(self, name: str, config: dict[str, Any], module_path: str | None = None) -> Base:
        found = self.find(name, module_path)
        logger.info("Creating connector with name: %s", name)
        return cast(Callable[[dict[str, Any]], Base], found)(config)
