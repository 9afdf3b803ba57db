"""The weight files that each load format reads."""

import contextlib
import glob
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from ucm._weights.file_digests import ModelFile, UnknownContentError
from ucm._weights.repos import Repo
from ucm._weights.source import ModelSource

_SAFETENSORS, _MISTRAL = "*.safetensors", "consolidated*.safetensors"
_INDEX, _MISTRAL_INDEX = "model.safetensors.index.json", "consolidated.safetensors.index.json"
# A loader takes the first of its patterns that finds anything.
_PATTERNS = {
    "auto": (_MISTRAL, _SAFETENSORS, "*.bin", "*.pt", "*.gguf"),
    "hf": (_SAFETENSORS, "*.bin", "*.pt", "*.gguf"),
    "bitsandbytes": (_SAFETENSORS, "*.bin", "*.pt"),
    "safetensors": (_SAFETENSORS,),
    "fastsafetensors": (_SAFETENSORS,),
    "instanttensor": (_SAFETENSORS,),
    "runai_streamer": (_SAFETENSORS,),
    "mistral": (_MISTRAL,),
    "pt": ("*.pt",),
    "gguf": ("*.gguf",),
    "npcache": ("np/*",),  # made from the .bin files once, and never again
}
_SHARDED_STATE = ("sharded_state", "runai_streamer_sharded")
_TAKE_MODEL_WEIGHTS = ("runai_streamer", "gguf", *_SHARDED_STATE)
_TRAINING_STATE = (
    "training_args.bin",
    "optimizer.bin",
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
)
# By the start of an architecture's name: what its class has the loader read instead, or as well.
_INSTEAD = {
    "Cosmos3": ("[tv]*er/*.safetensors",),
    "HYV4DFly": (_SAFETENSORS,),
    "Inkling2DSpark": ("mtp.safetensors",),
    "OmniEVIE": ("model.safetensors", "model-*.safetensors"),
}
_AS_WELL = {
    "Flint": ("*.gguf",),
    "KimiAudio": ("whisper-large-v3/*.safetensors",),
    "MoonshotKimia": ("whisper-large-v3/*.safetensors",),
    "MiMoV2Omni": (
        "audio_tokenizer/config.json",
        "audio_tokenizer/model.safetensors",
        "audio_tokenizer/pytorch_model.bin",
    ),
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def _tensor_names(file: Path) -> set[str]:
    with contextlib.suppress(ValueError, TypeError), file.open("rb") as stream:
        if (size := int.from_bytes(stream.read(8), "little")) <= _MAX_HEADER_BYTES:
            return set(json.loads(stream.read(size))) - {"__metadata__"}
    return set()


def _may_overlap(files: list[Path]) -> bool:
    """Of two files that have the same tensor, the one with the later name wins."""
    if len(files) == 1:
        return False
    if any(file.suffix != ".safetensors" for file in files):
        return True
    names = [name for file in files for name in _tensor_names(file)]
    return len(set(names)) < len(names)


def _shards(repo: Repo, names: list[str]) -> list[ModelFile]:
    by_name = _may_overlap([repo.folder / name for name in names])
    return [repo.file(name, role=name if by_name else "") for name in names]


def _indexed(index: Path) -> list[str]:
    if not index.is_file():
        return []
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UnknownContentError(f"{index} is not an index of weights") from None


def _matching(repo: Repo, pattern: str, load_format: str) -> list[ModelFile]:
    names = repo.names(pattern)
    if pattern not in (_SAFETENSORS, _MISTRAL):
        return _shards(repo, [name for name in names if not name.endswith(_TRAINING_STATE)])
    index = _MISTRAL_INDEX if pattern == _MISTRAL else _INDEX
    indexed = _indexed(repo.folder / index)
    # An index may list shards in a subfolder, or belong to a format that was never downloaded.
    is_followed = load_format != "runai_streamer" and bool(indexed)
    if is_followed and (names or (repo.folder / indexed[0]).exists()):
        names = indexed
    # vLLM does not download the index of a single consolidated file.
    counts = bool(names) and names == indexed and (pattern != _MISTRAL or len(names) > 1)
    return _shards(repo, names) + [repo.file(index)] * counts


def _first_match(repo: Repo, load_format: str) -> list[ModelFile]:
    if repo.folder.is_file():
        return _gguf_parts(repo.folder)
    for pattern in _PATTERNS[load_format]:
        if files := _matching(repo, pattern, load_format):
            return files
    raise UnknownContentError(f"{repo.folder} holds no weight files")


def _gguf_parts(file: Path) -> list[ModelFile]:
    """Such a model is named by its first part, and a vision tower lies beside it."""
    parts = re.sub(r"-\d+(-of-\d+\.gguf)$", r"-*\1", glob.escape(file.name))
    repo = Repo(file.parent)
    return _shards(repo, repo.names(parts, "*mmproj*.gguf"))


def _sharded_state(repo: Repo, source: ModelSource) -> list[ModelFile]:
    stages, ranks = source.pipeline_parallel_size, source.tensor_parallel_size
    pattern = (source.loader_options or {}).get("pattern")
    if not pattern and stages > 1:
        pattern = "model-pp-{pp_rank}-tp-{tp_rank}-part-{part}.safetensors"
    pattern = pattern or "model-rank-{rank}-part-{part}.safetensors"
    files = []
    for pp, tp in itertools.product(range(stages), range(ranks)):
        parts = pattern.format(pp_rank=pp, tp_rank=tp, rank=tp, part="*")
        if not (found := repo.by_name(parts)):
            raise UnknownContentError(f"{repo.folder / parts} is not on this host")
        files += found
    return files


def _tensorized(options: Any, ranks: int) -> list[ModelFile]:
    given = options["tensorizer_config"] if isinstance(options, dict) else options
    uri = given.get("tensorizer_uri") or f"{given.get('tensorizer_dir')}/model.tensors"
    files = []
    for rank in range(ranks):
        if not os.path.isfile(name := uri % rank if ranks > 1 else uri):
            raise UnknownContentError(f"{name} is not a file on this host")
        files.append(Repo(Path()).file(name, role=f"rank {rank}"))
    return files


def _own_patterns(table: dict[str, tuple[str, ...]], hf_config: Any) -> list[str]:
    architectures = getattr(hf_config, "architectures", None) or ()
    starts = [start for start in table if any(each.startswith(start) for each in architectures)]
    return [pattern for start in starts for pattern in table[start]]


def _repo_of(name: str, revision: Any, source: ModelSource) -> Repo:
    # For ModelScope, vLLM's default loader ignores --download-dir.
    return source.repo(name, revision, None if source.uses_modelscope else source.download_dir)


def checkpoint_of(name: str, source: ModelSource) -> list[ModelFile]:
    """That of a model which the source's config names."""
    if source.load_format not in _PATTERNS:
        return []  # the other loaders read a whole model's state
    return _first_match(_repo_of(name, None, source), source.load_format)


def checkpoint(source: ModelSource) -> list[ModelFile]:
    name, revision, load_format = source.name, source.revision, source.load_format
    if load_format == "tensorizer":
        return _tensorized(source.loader_options, source.tensor_parallel_size)
    if load_format not in (*_PATTERNS, *_SHARDED_STATE):
        raise UnknownContentError(f"the weights are loaded as {load_format!r}")
    if load_format in _TAKE_MODEL_WEIGHTS and source.weights_name:
        name, revision = source.weights_name, revision and str(revision)
    repo = _repo_of(name, revision, source)
    if load_format in _SHARDED_STATE:
        return _sharded_state(repo, source)
    files = repo.by_name(*_own_patterns(_INSTEAD, source.hf_config))
    if not files or load_format == "runai_streamer":
        files += _first_match(repo, load_format)
    return files + repo.by_name(*_own_patterns(_AS_WELL, source.hf_config))
