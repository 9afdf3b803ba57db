"""src/sparse/types.h and sparse.h, written again in NumPy. Keys are [token, KV head, channel]."""

import functools

import numpy as np
import torch

SKETCH, MEAN, HASH, PRUNED = range(4)


@functools.cache
def rotation(size):
    hadamard = np.ones((1, 1))
    while len(hadamard) < size:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    matrix = torch.eye(size).double()
    for turn in range(3):
        mixed = (turn * 256 + np.arange(size, dtype=np.uint32) + 1) * np.uint32(0x9E3779B1)
        flips = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) >> 31
        matrix = matrix @ torch.from_numpy(np.where(flips, -1, 1)[:, None] * hadamard)
    return matrix


def signs_of(vectors):
    size = vectors.shape[-1]
    matrix = rotation(max(32, 1 << (size - 1).bit_length()))[:size]
    return (torch.from_numpy(vectors).double() @ matrix).numpy() > 0


def words_of(codes, shifts):
    """From [..., token, channel] to [..., word, token]."""
    codes = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, len(shifts))
    return (codes << np.uint32(shifts)).sum(-1, np.uint32).swapaxes(-1, -2)


def bytes_of(array, kept_axes=2):
    return np.ascontiguousarray(array).reshape(*array.shape[:kept_axes], -1).view(np.uint8)


def by_block(case, keys):
    """[block, head, token, channel] of the full blocks."""
    full = keys[: len(keys) // case.block * case.block]
    return full.reshape(-1, case.block, *keys.shape[1:]).swapaxes(1, 2)


def calibrate(case, keys):
    """[head, ...], of the blocks that a request has when it is first observed."""
    if case.summary == HASH:
        return keys.mean(0).astype(np.float16)
    if case.summary == PRUNED:
        order = np.argsort(-np.abs(keys).sum(0), kind="stable")
        return order[:, : case.channels].astype(np.uint8)
    return np.zeros((case.kv_heads, 0), np.uint8)


def summarise(case, keys, calibration):
    """The stored bytes and what they stand for, both by [block, head]."""
    blocks = by_block(case, keys)
    if case.summary == MEAN:
        means = blocks.mean(2).astype(np.float16)
        return bytes_of(means), means
    if case.summary == HASH:
        signs = signs_of(blocks - calibration[:, None])
        return bytes_of(words_of(signs, range(32))), signs
    if case.summary == PRUNED:
        units = blocks.reshape(*blocks.shape[:2], -1, case.merge, case.size).mean(3)
        units = units.astype(np.float16)
        kept = np.take_along_axis(units, calibration[None, :, None], 3).swapaxes(2, 3)
        is_kept = (np.arange(case.size) == calibration[..., None]).any(1)
        padded = np.pad(kept, [(0, 0)] * 3 + [(0, -kept.shape[3] % 8)])
        return bytes_of(padded), units * is_kept[:, None]
    low, step, codes = sketch(case, blocks)
    shifts = [byte + bit for bit in range(0, 8, case.bits) for byte in (0, 8, 16, 24)]
    stored = np.concatenate([bytes_of(x, 3) for x in (low, step, words_of(codes, shifts))], 3)
    return bytes_of(stored), (low + step * codes).reshape(blocks.shape)


def sketch(case, blocks):
    """Each is [block, head, group, token or 1, channel]."""
    groups = blocks.reshape(*blocks.shape[:2], -1, 16 if case.block % 32 else 32, case.size)
    top = 2**case.bits - 1
    low = groups.min(3, keepdims=True).astype(np.float16)
    step = (np.ptp(groups, axis=3, keepdims=True) / top).astype(np.float16)
    levels = np.divide(groups - low, step, np.zeros_like(groups), where=step > 0)
    return low, step, np.floor(levels + 0.5).clip(0, top)


def rounding_errors(case, blocks, queries):
    """What it adds to a sketch's logits that their factors are bytes."""
    _, step, codes = sketch(case, blocks)
    factors = np.einsum("bhrc,vhgc->bvhgrc", step[:, :, :, 0], np.float32(queries))
    scale = np.float32(127) / np.abs(factors).max(5, keepdims=True)
    errors = np.rint(factors * scale) / scale.astype(float) - factors
    return np.einsum("bvhgrc,bhrtc->bvhgrt", errors, codes).reshape(*errors.shape[:4], -1)


def scores(case, keys, calibration, queries, first, end):
    """Of the candidates. `queries` is [vote, query head, channel], scaled."""
    known = summarise(case, keys, calibration)[1][first:end].astype(float)
    queries = queries.astype(float).reshape(len(queries), case.kv_heads, case.group, case.size)
    if case.summary == MEAN:
        return np.einsum("bhc,hc->b", known, queries.mean((0, 2)))
    if case.summary == HASH:
        return (known == signs_of(queries.mean((0, 2)))[:, None]).sum(3).max((1, 2))
    logits = np.einsum("bhtc,vhgc->bvhgt", known, queries)
    if case.summary == SKETCH:
        logits += rounding_errors(case, by_block(case, keys)[first:end], queries)
    masses = np.exp(logits).sum(4)
    totals = masses.sum(0)
    if case.summary == SKETCH:
        always = np.concatenate([keys[: first * case.block], keys[end * case.block :]])
        totals += np.exp(np.einsum("thc,vhgc->tvhg", always, queries)).sum(0)
    return (masses / totals).sum((1, 2, 3))


def best(scores, first, keep):
    """Of equals, the later."""
    return sorted(first + np.argsort(scores, kind="stable")[len(scores) - keep :])
