"""A model's RoPE, measured on its own keys. So no table, formula or module of it need be known."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.float64]  # [position][sample][channel]; the samples are the same at each position
Channels = NDArray[np.int32]

# A position tells each angle only up to whole turns, which the one before it settles.
_GROWTH = 8
_HELD_OUT = (0.013, 0.11, 0.37, 0.71, 0.93)  # shares of the last position
# Of a key's length. Rounding to 16 bits explains 0.005. Later layers' inputs are rounded too, in
# ways that depend on a token's row and may change its experts.
_WORST_IN_FIRST_LAYER, _MEDIAN_IN_ANY_LAYER = 0.03, 0.15


class Rotation(NamedTuple):
    order: Channels  # each pair's first channel, and then each pair's second
    speeds: NDArray[np.float64]  # each pair's angle for one position

    def turns(self, positions: Sequence[int]) -> NDArray[np.float32]:
        """For each position, each pair's cosine and then each pair's sine."""
        angles = np.outer(positions, self.speeds)
        return np.hstack((np.cos(angles), np.sin(angles))).astype(np.float32)


def probe_positions(last: int) -> list[int]:
    rising = [0, 1]
    while rising[-1] < last:
        rising.append(min(last, rising[-1] * _GROWTH))
    return rising + [round(share * last) for share in _HELD_OUT]


def _plan(size: int) -> Iterator[Channels]:
    """Neighbours as pairs; or else the two halves of the channels that turn, which come first."""
    channels = np.arange(size, dtype=np.int32)
    yield np.concatenate((channels[::2], channels[1::2]))
    for turning in range(size, 0, -2):
        halves = np.hstack((channels[:turning].reshape(2, -1), channels[turning:].reshape(2, -1)))
        yield halves.flatten()


def _as_pairs(keys: Keys, order: Channels) -> NDArray[np.complex128]:
    first, second = np.split(keys[..., order], 2, axis=-1)
    return np.asarray(first + 1j * second)


def _fit(keys: Keys, positions: Sequence[int], order: Channels) -> Rotation:
    pairs, speeds = _as_pairs(keys, order), np.zeros(len(order) // 2)
    for position, turned in zip(positions[1 : -len(_HELD_OUT)], pairs[1:], strict=False):
        turn = (turned * pairs[0].conj()).sum(0)
        speeds += np.angle(turn * np.exp(-1j * speeds * position)) / position
    return Rotation(order, speeds)


def _errors(keys: Keys, positions: Sequence[int], rotation: Rotation) -> NDArray[np.float64]:
    """For each position and sample, as a share of the key's length."""
    pairs = _as_pairs(keys, rotation.order)
    expected = pairs[0] * np.exp(1j * np.outer(positions, rotation.speeds))[:, None]
    lengths = np.linalg.norm(pairs[0], axis=-1) + 1e-20
    return np.asarray(np.linalg.norm(pairs - expected, axis=-1)[1:] / lengths)


def measure(layers: Sequence[Keys], positions: Sequence[int]) -> Rotation:
    """Raises ValueError, with what the model does instead."""
    first = layers[0]
    fits = (_fit(first, positions, order) for order in _plan(first.shape[-1]))
    rotation = min(fits, key=lambda fit: float(_errors(first, positions, fit).mean()))
    if not _errors(first, positions, rotation).max() <= _WORST_IN_FIRST_LAYER:
        raise ValueError("keys that depend on their position by more than a rotation")
    for layer, keys in enumerate(layers):
        if not np.median(_errors(keys, positions, rotation)) <= _MEDIAN_IN_ANY_LAYER:
            raise ValueError(f"layers with unequal RoPE, such as 0 and {layer}")
    return rotation
