"""Attention by true position and the reading of keys, against their definitions in float64.

The C kernels run at each width. Triton's runs on UCM_TEST_DEVICE, or else in its interpreter.
"""

import os
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import triton
from torch import bfloat16, float16, float32
from triton.backends.compiler import GPUTarget

from tests.gpu.sparse_rig import LAYOUTS
from ucm._errors import BadInputError
from ucm.sparse import _triton_attention
from ucm.sparse._attention import NO_WINDOW, Caches, HostAttention, Tokens
from ucm.sparse._kernels import Packing
from ucm.sparse._rotation import Rotation
from ucm.sparse._triton_attention import TritonAttention

DEVICE = torch.device(os.environ.get("UCM_TEST_DEVICE", "cpu"))
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
LANES = {"plain": 1, "simd": 8, "wide": 16}
BACKENDS = ["triton"] if IS_INTERPRETED else [*LANES, *["triton"] * (DEVICE.type == "cuda")]
LENGTH, PAGES, HEADS = 512, 120, 2
TOLERANCES = {float32: 2e-5, float16: 6e-3, bfloat16: 5e-2}


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype = float32
    block: int = 32
    size: int = 64
    group: int = 3
    layout: str = "transposed"
    pairing: str = "halves"

    def __str__(self):
        return "-".join(map(str, vars(self).values())).replace("torch.", "")

    def order(self):
        channels = np.arange(self.size, dtype=np.int32)
        if self.pairing == "neighbours":
            return np.concatenate((channels[::2], channels[1::2]))
        return (
            channels if self.pairing == "halves" else np.random.default_rng(0).permutation(channels)
        )


CASES = [
    Case(),
    Case(bfloat16, 16, 128, 4, "tiles", "neighbours"),
    Case(float16, 48, 80, 1, "token-major", "any"),
    Case(float32, 128, 16, 7, "head-major", "neighbours"),
    Case(float16, 32, 256, 5),
]


def places_of(case):
    """Of keys and of values in a page, by head, token and channel."""
    shape = (HEADS, case.block, case.size)
    keys = LAYOUTS[case.layout](*np.indices(shape), *shape)
    if "major" in case.layout:
        return keys, keys + case.size
    in_order = keys[:, :1, :1] + np.arange(keys[0].size).reshape(shape[1:])
    return keys, (in_order if case.layout == "transposed" else keys) + keys[0].size


def packing_of(places):
    first = places[0, 0, 0]
    axes = places[:, 0, 0], places[0, :, 0] - first, places[0, 0] - first
    return Packing(*(axis.tolist() for axis in axes))


class Rig:
    """What no request has written is NaN, as is all of layer 0."""

    def __init__(self, case, backend, window=NO_WINDOW, layout=None):
        if IS_INTERPRETED and case.dtype == bfloat16:  # the interpreter lacks it
            case = replace(case, dtype=float16)
        if backend == "triton" and "major" not in case.layout:
            case = replace(case, layout="head-major")
        self.case, self.window = case, window
        self.device = DEVICE if backend == "triton" else torch.device("cpu")
        self.random = torch.Generator().manual_seed(0)
        self.free = torch.randperm(PAGES, generator=self.random).tolist()
        self.places = places_of(replace(case, layout=layout or case.layout))
        page = 2 * self.places[0].size
        self.memory = torch.full((PAGES, 2, page), torch.nan, dtype=case.dtype, device=self.device)
        shape = (HEADS, case.block, 2 * case.size)
        if case.layout == "token-major":
            layers = self.memory.view(PAGES, 2, shape[1], shape[0], -1).transpose(2, 3)
        else:
            layers = self.memory.view(PAGES, 2, *shape)
        caches = Caches(layers.unbind(1), *map(packing_of, self.places), HEADS * case.group)
        speeds = 1e4 ** -np.linspace(0, 1, case.size // 2)
        speeds[-2:] = 0
        self.rotation = Rotation(case.order(), speeds)
        kind = TritonAttention if backend == "triton" else HostAttention
        self.attention = kind(caches, self.rotation, LENGTH, window)
        if backend in LANES:
            self.attention.model.max_lanes = LANES[backend]

    def vectors(self, tokens, heads):
        shape = (tokens, heads, self.case.size)
        return torch.randn(shape, generator=self.random).to(self.case.dtype).double()

    def add(self, length):
        """Gives its blocks, keys and values."""
        size = self.case.block
        blocks, tokens = [self.free.pop() for _ in range(0, length, size)], np.arange(length)
        both = self.vectors(length, HEADS), self.vectors(length, HEADS)
        for vectors, places in zip(both, self.places, strict=True):
            at = np.array(blocks)[tokens // size, None, None], places.swapaxes(0, 1)[tokens % size]
            self.memory[:, 1][at] = vectors.to(self.device, self.case.dtype)
        return blocks, *both

    def turned(self, vectors, positions):
        order = torch.from_numpy(self.rotation.order)
        angles = torch.outer(torch.as_tensor(positions), torch.from_numpy(self.rotation.speeds))
        pairs = torch.complex(*vectors[..., order].chunk(2, -1)) * torch.exp(1j * angles)[:, None]
        return torch.cat((pairs.real, pairs.imag), -1)[..., order.argsort()]

    def expected(self, query, position, scale, keys, values):
        """Each key is moved forward until it is no further back than the window."""
        excess = (position - self.window - torch.arange(position + 1)).clamp(min=0)
        keys = self.turned(keys[: position + 1], excess)
        grouped = query.view(HEADS, self.case.group, -1) * scale
        shares = torch.einsum("hgc,thc->hgt", grouped, keys).softmax(-1)
        return torch.einsum("hgt,thc->hgc", shares, values[: position + 1]).flatten(0, 1)

    def assert_attends(self, *rows, loudness=1):
        """Each row has a request's positions."""
        requests = [self.add(row[-1] + 1) if row else ([],) for row in rows]
        positions = [(at, each) for row, each in zip(rows, requests, strict=True) for at in row]
        count, dtype = len(positions), self.case.dtype
        scales = torch.linspace(1, 2, count) * loudness * self.case.size**-0.5
        table = [[*blocks, *[-(2**30)] * (40 - len(blocks))] for blocks, *_ in requests]
        starts = np.cumsum([0, *map(len, rows)]).tolist()
        starts, places, table = (
            torch.tensor(each, dtype=torch.int32, device=self.device)
            for each in (starts, [at for at, _ in positions], table)
        )
        tokens = Tokens(starts, places, scales.to(self.device), table, max(map(len, rows)))
        heads = HEADS * self.case.group
        queries = self.vectors(count + 1, heads + 2)  # as in one tensor with the keys and values
        output = torch.full((count + 1, heads, self.case.size), 7, dtype=dtype, device=self.device)
        self.attention.attend(1, tokens, queries.to(self.device, dtype)[:, :heads], output)
        expected = [
            self.expected(query[:heads], at, scale, *request[1:])
            for query, scale, (at, request) in zip(queries, scales, positions, strict=False)
        ]
        error = (output[:count].cpu() - torch.stack(expected)).abs().max()
        assert error < TOLERANCES[dtype] * loudness
        assert (output[count] == 7).all()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_mixed_batch_attends_with_distances_capped(backend, case):
    rows = [range(70, 215), [300], [], [0], [99], [100], [101], range(3)]
    Rig(case, backend, window=100).assert_attends(*rows)


@pytest.mark.parametrize("window", [1, 63, 64, 65])
def test_the_windows_edge_may_lie_anywhere_in_a_tile(backend, window):
    Rig(Case(size=16, group=1), backend, window).assert_attends(range(200))


@pytest.mark.parametrize("position", [0, 63, 64, 200, LENGTH - 1])
def test_one_token_whose_keys_are_shared_out_among_threads(backend, position):
    Rig(Case(), backend, window=70).assert_attends([position])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_scattered_tokens_are_masked_by_their_true_positions(backend, case):
    Rig(case, backend).assert_attends([0, 1, 5, 63, 64, *range(100, 140, 3), 390, 391, 500])


def test_many_requests_and_more_heads_than_rows(backend):
    Rig(Case(size=16), backend, 20).assert_attends(*[[n] for n in range(40)])
    Rig(Case(size=16, group=200), backend, 20).assert_attends([30, 31])


def test_logits_too_large_for_an_exponential(backend):
    Rig(Case(), backend, window=100).assert_attends(range(180, 200), [300], loudness=100)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_keys_are_read_at_other_positions_and_values_as_they_are(backend, case):
    rig = Rig(case, backend)
    blocks, keys, values = rig.add(150)
    tokens, shifts = torch.arange(149, 3, -2), torch.arange(73, dtype=torch.int32) * 7
    slots = torch.tensor(blocks)[tokens // case.block] * case.block + tokens % case.block
    read = rig.attention.read(1, slots.to(rig.device), shifts.to(rig.device))
    assert (read[0].cpu() - rig.turned(keys[tokens], shifts)).abs().max() < 1e-5
    assert torch.equal(read[0][0].cpu(), keys[149])
    assert torch.equal(read[1].cpu(), values[tokens])


def test_a_gpus_pages_in_another_order_are_refused():
    with pytest.raises(BadInputError, match="how this attention back end packs"):
        Rig(Case(), "triton", layout="transposed")


if not IS_INTERPRETED:

    @pytest.mark.parametrize(
        ("capability", "case", "window", "rows"),
        [(90, Case(bfloat16, 16, 128, 4), 4096, 64), (80, CASES[2], NO_WINDOW, 1)],
        ids=str,
    )
    def test_triton_compiles_the_kernel_for_tensor_cores(capability, case, window, rows):
        kernel = _triton_attention._attend
        constants = Rig(case, "triton", window).attention.constants(rows)
        constants |= {"OUTPUT_STRIDES": (1024, 128), "QUERY_STRIDES": (1536, 128)}
        element = "*bf16" if case.dtype == bfloat16 else "*fp16"
        types = dict.fromkeys(kernel.arg_names, "*i32") | dict.fromkeys(constants, "constexpr")
        types |= dict.fromkeys(["output", "queries", "cache"], element)
        types |= {"scales": "*fp32", "turns": "*fp32", "table_stride": "i32"}
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, types, constants),
            GPUTarget("cuda", capability, 32),
            {"num_stages": 1},
        )
        assert "mma" in compiled.asm["ptx"]
        assert compiled.metadata.shared < 99 << 10  # the least that a GPU since Ampere has
