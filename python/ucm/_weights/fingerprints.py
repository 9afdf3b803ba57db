"""Checksums of the weights that a worker holds now. They run in the worker, on its device."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ucm.logger import init_logger

logger = init_logger(__name__)

_CHUNK_WORDS = 1 << 20  # a GPU that serves has little memory to spare
_SAMPLE_BYTES = 256  # of each tensor


class Fingerprint(NamedTuple):
    sample: bytes
    whole: bytes | None


@torch.inference_mode()
def take(loaded: Iterable[torch.nn.Module], whole: bool) -> Fingerprint:
    """One that cannot be taken equals no other."""
    try:
        models = list(loaded)
        states = (each for model in models for each in model.state_dict().values())
        tensors = [_bytes_of(each) for each in states if torch.is_tensor(each) and each.numel()]
        packed = b"".join(mark for model in models for mark in _packed_weights(model))
        samples = [each[:: len(each) // _SAMPLE_BYTES | 1] for each in tensors]
        return Fingerprint(packed + _digest(samples), _digest(_sums(tensors)) if whole else None)
    except Exception as error:
        logger.warning("the weights cannot be read, and count as changed: %s", error)
        return Fingerprint(secrets.token_bytes(16), None)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of memory, so that a transposed weight is not copied."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(axes).contiguous().view(-1).view(torch.uint8)


def _packed_weights(model: Any) -> Iterator[bytes]:
    """vLLM's CPU kernels empty a weight, and keep it packed inside a function. New weights get a
    new function, so each is marked."""
    for module in model.modules():
        if any(not each.numel() for each in module.parameters(recurse=False)):
            for kernel in filter(callable, vars(module).values()):
                yield getattr(kernel, "__dict__", {}).setdefault("_ucm", secrets.token_bytes(8))


def _sums(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Of 32-bit words times random 64-bit factors: equal by chance once in 2^32 at worst."""
    chance = torch.Generator().manual_seed(0)
    factors = torch.randint(-(2**63), 2**63 - 1, (_CHUNK_WORDS,), generator=chance, device="cpu")
    by_device = {each.device: factors.to(each.device) for each in tensors}
    sums = []
    for tensor in tensors:
        is_words = len(tensor) % 4 == 0 and tensor.storage_offset() % 4 == 0
        for chunk in torch.split(tensor.view(torch.int32) if is_words else tensor, _CHUNK_WORDS):
            sums.append((chunk * by_device[tensor.device][: len(chunk)]).sum().view(1))
    return sums


def _digest(rows: list[torch.Tensor]) -> bytes:
    """With one copy from each device."""
    digest = hashlib.sha256()
    for device in dict.fromkeys(row.device for row in rows):
        digest.update(torch.cat([row for row in rows if row.device == device]).cpu().numpy().data)
    return digest.digest()
