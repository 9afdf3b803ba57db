"""Where an engine took a model from, and how it read it."""

from dataclasses import dataclass
from typing import Any

from ucm._weights.repos import Repo, find_repo


@dataclass(frozen=True)
class ModelSource:
    name: str  # a folder, a file or a hub's repository
    hf_config: Any
    revision: Any = None
    uses_modelscope: bool = False
    download_dir: str | None = None
    load_format: str = "auto"
    loader_options: Any = None
    weights_name: str = ""  # if the loader is given another than `name`
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    quantization: str | None = None
    takes_media: bool = False
    encoder_scales: str | None = None
    trust_remote_code: bool = False
    code_revision: str | None = None
    config_name: str | None = None  # if the config has a source of its own
    config_revision: Any = None
    auto_classes: frozenset[str] = frozenset()  # the keys of `auto_map` that the engine imports

    def repo(self, name: str, revision: Any, cache_dir: str | None = None) -> Repo:
        return find_repo(name, revision, cache_dir, in_modelscope=self.uses_modelscope)
