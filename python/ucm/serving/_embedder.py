"""Sentence vectors from a model in ONNX form."""

import functools
import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ucm._errors import BadInputError, StoreError

MAX_TOKENS = 256  # the length that the default model was made for
_WEIGHTS, _TOKENIZER = "onnx/model.onnx", "tokenizer.json"

Vector = NDArray[np.float32]


def _fetch(model: str, name: str) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        for file in (folder / name, folder / Path(name).name):
            if file.is_file():
                return file
        raise BadInputError(f"embedding_model {model} has no {name}: export the model to ONNX")
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(model, name), str):
        return Path(cached)
    return Path(huggingface_hub.hf_hub_download(model, name))


class Embedder:
    """The mean of a model's token vectors, at unit length. Any thread may call."""

    def __init__(self, model: str) -> None:
        try:
            import onnxruntime
            import tokenizers

            weights, tokenizer = _fetch(model, _WEIGHTS), _fetch(model, _TOKENIZER)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1  # its pool would spin beside the engine
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            self._tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer))
        except ImportError as error:
            raise StoreError(
                f"similar hits and drafts need {error.name}: pip install 'ucm-kv[semantic]'"
            ) from None
        except StoreError:
            raise
        except Exception as error:  # the three libraries have no common kind
            raise BadInputError(
                f"cannot load embedding_model {model} ({error}): give a folder or a Hugging Face "
                f"repository that has {_WEIGHTS} and {_TOKENIZER}"
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._inputs = {each.name for each in self._session.get_inputs()}
        self.digest = b""
        for file in (weights, tokenizer):
            with file.open("rb") as stream:
                self.digest += hashlib.file_digest(stream, "sha256").digest()

    def __call__(self, text: str) -> Vector | None:
        """None for a text that is too long, since a vector of its start would hide its end."""
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        if ids.size > MAX_TOKENS:
            return None
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        states = self._session.run(None, {name: known[name] for name in self._inputs})[0]
        vector: Vector = states.reshape(-1, states.shape[-1]).mean(axis=0, dtype=np.float32)
        return vector / np.linalg.norm(vector)


load_embedder = functools.lru_cache(maxsize=2)(Embedder)
