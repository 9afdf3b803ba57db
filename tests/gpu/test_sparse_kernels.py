"""Sparse attention's kernels against NumPy: plain, SIMD, and CUDA on UCM_TEST_DEVICE."""

import itertools
import os
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import bfloat16, float16, float32

from tests.gpu import sparse_reference as reference
from tests.gpu.sparse_reference import HASH, MEAN, PRUNED, SKETCH
from tests.gpu.sparse_rig import LAYERS, UNSET, Case, Rig
from tests.gpu.stand_in_gpu import StandInGpu
from ucm import _native
from ucm._errors import BadInputError, StoreError
from ucm.sparse import _nvrtc
from ucm.sparse._cuda_kernels import CudaKernels, constants_of
from ucm.sparse._kernels import Batch, HostKernels

DEVICE = torch.device(os.environ.get("UCM_TEST_DEVICE", "cpu"))
CPU = torch.device("cpu")
SHAPES = [
    (float32, 16, 32, 1, "transposed"),
    (bfloat16, 32, 128, 4, "transposed"),
    (float16, 48, 80, 3, "transposed"),
    (bfloat16, 128, 64, 5, "head-major"),
    (float16, 16, 256, 2, "token-major"),
    (float32, 32, 64, 7, "token-major"),
    (bfloat16, 32, 16, 6, "tiles"),
]
VARIANTS = [
    {"kv_heads": 3, "merge": 16, "channels": 1},
    {"merge": 2, "channels": 32},
    {"bits": 4, "votes": 3, "merge": 3, "channels": 21},
    {"kv_heads": 1, "votes": 2, "merge": 1, "channels": 64},
    {"bits": 4, "merge": 4, "channels": 256},
    {"bits": 4, "votes": 2, "merge": 8, "channels": 16},
    {"votes": 8, "merge": 2, "channels": 5},
]
EACH_SUMMARY = pytest.mark.parametrize(
    "case", [Case(summary) for summary in (SKETCH, MEAN, HASH, PRUNED)], ids=str
)


def cases():
    for summary in (SKETCH, MEAN, HASH, PRUNED):
        for index, (shape, variant) in enumerate(zip(SHAPES, VARIANTS, strict=True)):
            # The stand-in compiles each case, so it takes every shape only for sketches.
            is_on_cuda = DEVICE.type == "cuda" or index % 2 == (summary in (SKETCH, MEAN))
            for backend in ["plain", "simd", *["cuda"] * (is_on_cuda or summary == SKETCH)]:
                yield backend, Case(summary, *shape, **variant)


class Backend(NamedTuple):
    device: torch.device
    open: Callable


def plain(model, caches, layout):
    model.is_plain = True
    return HostKernels(model, caches, layout)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return StandInGpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def cuda(request, monkeypatch):
    if DEVICE.type != "cuda":
        request.getfixturevalue("stand_in").install(monkeypatch)
    return Backend(DEVICE, CudaKernels)


@pytest.fixture(params=["plain", "simd", "cuda"])
def backend(request):
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    return Backend(CPU, plain if request.param == "plain" else HostKernels)


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, a team of threads takes milliseconds over each small loop."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_selected(rig):
    for request in rig.requests:
        for layer in range(LAYERS):
            scores = request.scores[layer, request.first :].cpu().numpy()
            expected = rig.expected_scores(request, layer)
            np.testing.assert_allclose(scores, expected, rtol=5e-5, atol=2e-6)
            best = reference.best(scores, request.first, request.keep)
            assert request.chosen[layer].tolist() == (
                best if request.picks else [UNSET] * len(best)
            )
        assert (request.scores[LAYERS] == -77).all()
        assert (request.chosen[LAYERS] == UNSET).all()


def assert_tables(rig):
    for layer in range(LAYERS):
        table = rig.written_table(layer)
        assert table[0] == []
        for request in rig.requests:
            used = range(request.end, -(-request.length // rig.case.block))
            blocks = [*range(request.first), *request.chosen[layer].tolist(), *used]
            assert table[request.table_row] == [request.blocks[block] for block in blocks]


@pytest.mark.parametrize(("backend", "case"), list(cases()), indirect=["backend"], ids=str)
def test_each_step_summarises_scores_and_chooses_as_the_reference_does(backend, case):
    rig = Rig(case, backend)
    short, long = rig.add(6, first=0, keep=1), rig.add(12, first=2, keep=3)
    edge = case.block
    for lengths in [(3, 0), (3, 1), (4, 0), (6, -7)]:
        rig.grow(short, lengths[0] * edge + lengths[1], recent=1)
        rig.grow(long, (lengths[0] + 6) * edge + lengths[1] - 1)
        rig.observe()
        rig.select()
        assert torch.equal(rig.memory.cpu(), rig.expected_memory())
        assert_selected(rig)
    assert_tables(rig)


@pytest.mark.parametrize("case", [Case(SKETCH), Case(MEAN)], ids=str)
def test_a_request_of_many_blocks_beside_a_short_one(backend, case):
    rig = Rig(case, backend, pages=1400)
    rig.grow(rig.add(1100, keep=277), 1100 * case.block - 3)
    rig.grow(rig.add(6), 6 * case.block)
    torch.set_num_threads(3)
    rig.observe()
    rig.select()
    torch.set_num_threads(1)
    assert_selected(rig)
    assert_tables(rig)


@EACH_SUMMARY
def test_a_block_is_summarised_once_so_its_keys_may_leave(backend, case):
    rig = Rig(case, backend)
    request = rig.add(12)
    rig.grow(request, 10 * case.block)
    rig.observe()
    rig.memory[request.blocks[request.first : request.end]] = 255
    rig.grow(request, 12 * case.block)
    rig.observe()
    rig.select()
    assert_selected(rig)


@pytest.mark.parametrize(("summary", "keep"), [(SKETCH, 4), (MEAN, 0), (MEAN, 37), (HASH, 1)])
def test_of_equal_blocks_the_later_win(backend, summary, keep):
    case = Case(summary)
    rig = Rig(case, backend)
    request = rig.add(40, keep=keep)
    request.keys[:] = np.tile(request.keys[:, : case.block], (1, 40, 1, 1))
    rig.grow(request, 40 * case.block)
    rig.observe()
    rig.select()
    assert request.chosen[:LAYERS].tolist() == [list(range(38 - keep, 38))] * LAYERS
    assert_tables(rig)


@EACH_SUMMARY
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_keys_give_as_many_blocks_as_asked_for(backend, case):
    rig = Rig(case, backend)
    for spoiled, value in itertools.product((3, 70, slice(None)), (-np.nan, np.inf, -1e30)):
        request = rig.add(8, keep=3)
        request.keys[:, spoiled] = value
        rig.grow(request, 8 * case.block - 5)
    rig.observe()
    rig.select()
    for request in rig.requests:
        for chosen in request.chosen[:LAYERS].tolist():
            assert chosen == sorted(set(chosen) & set(range(request.first, request.end)))
        assert (request.chosen[LAYERS] == UNSET).all()


@pytest.mark.parametrize("summary", [SKETCH, PRUNED])
def test_logits_too_large_for_an_exponential_still_find_their_block(backend, summary):
    rig = Rig(Case(summary, group=1, kv_heads=1, merge=1, channels=32), backend)
    request = rig.add(12, keep=1)
    request.keys[:, 5 * 16 + 3], request.keys[:, 5 * 16 + 4] = 30000, -30000
    rig.grow(request, 12 * 16)
    rig.observe()
    rig.select()
    assert request.chosen[:LAYERS].tolist() == [[5]] * LAYERS
    assert request.scores[:LAYERS, 5].tolist() == pytest.approx([1] * LAYERS)


@pytest.mark.parametrize("bits", [2, 4])
def test_a_sketchs_largest_sums_do_not_overflow(backend, bits):
    rig = Rig(Case(SKETCH, size=256, bits=bits), backend)
    request = rig.add(6)
    rig.random = SimpleNamespace(normal=lambda size: np.full(size, 0.25))
    request.keys[:] = np.arange(6 * 16)[:, None, None] % 2
    rig.grow(request, 6 * 16)
    rig.observe()
    rig.select()
    assert_selected(rig)


def test_a_background_selection_goes_by_the_step_that_started_it(backend):
    case = Case(SKETCH)
    rig = Rig(case, backend)
    for picks in (True, False):
        rig.grow(rig.add(12), 12 * case.block - 2)
        rig.requests[-1].picks = picks
    rig.observe()
    ticket = rig.kernels.start_selecting(rig.batch, range(LAYERS))
    rig.batch.table.fill_(rig.free[0])
    for request in rig.requests:
        request.queries.zero_()
    ticket.result()
    assert ticket.done()
    assert_selected(rig)
    rig.kernels.close()


def test_a_table_takes_the_engines_blocks_as_they_are_given(backend):
    rig = Rig(Case(SKETCH), backend)
    request = rig.add(8)
    rig.grow(request, 7 * 16 + 1)
    rig.observe()
    request.chosen[1] = torch.tensor([~0, 4, ~90])
    blocks = request.blocks
    assert rig.written_table(1) == [[], [blocks[0], 0, blocks[4], 90, *blocks[6:]]]


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"block": 24}, "not 24: set --block-size"),
        ({"block": 2048}, "not 2048: set --block-size"),
        ({"size": 72}, "has 72: remove"),
        ({"size": 576}, "has 576: remove"),
        ({"merge": 3}, "merge is 3: it must divide"),
        ({"merge": 0}, "merge is 0: it must divide"),
    ],
)
def test_a_shape_that_the_kernels_cannot_take_is_refused(shape, words):
    with pytest.raises(BadInputError, match=words):
        Case(PRUNED, **shape).measured()


def test_a_batch_may_be_empty(backend):
    rig = Rig(Case(HASH), backend)
    table = torch.zeros((1, 2), dtype=torch.int32, device=rig.device)
    rig.batch = Batch([], table, table)
    rig.kernels.observe(rig.batch, 0, torch.zeros((1, 4, 32), device=rig.device))
    rig.select()
    assert rig.written_table(0) == [[]]


def test_scores_on_the_host_outlive_the_gpus_writing_of_them(cuda):
    rig = Rig(Case(MEAN), cuda)
    request = rig.add(8)
    request.picks = False
    rig.grow(request, 8 * 16)
    rig.observe()
    rig.kernels.select(rig.batch, 0)
    scores = weakref.ref(request.scores)
    del rig.batch, request.scores
    assert scores() is not None
    rig.kernels.wait_for_scores()
    assert scores() is None


@pytest.mark.parametrize(
    ("capability", "case"),
    [
        ((9, 0), Case(SKETCH, bfloat16, 32, 128, 4, kv_heads=8)),
        ((7, 5), Case(MEAN, float16, 16, 64)),
        ((8, 0), Case(HASH, float32, 48, 80)),
        ((12, 0), Case(PRUNED, bfloat16, 1024, 256, 16, kv_heads=8, votes=64)),
    ],
    ids=str,
)
def test_nvrtc_compiles_the_kernels(capability, case):
    image = _nvrtc.compile_for(capability, constants_of(case.measured()))
    assert image.startswith(b"\x7fELF")
    assert b"\0choose\0" in image


def test_a_gpu_that_nvrtc_does_not_know_is_named():
    with pytest.raises(StoreError, match=r"sm_11 \(.*invalid value.*\): install the CUDA build"):
        _nvrtc.compile_for((1, 1), constants_of(Case(MEAN).measured()))


class Slots:
    FIRST, END, KEEP = 2, 30, 6

    def __init__(self, spare):
        self.holders = np.full(self.KEEP + spare, -1, np.int32)
        self.live = np.zeros(self.KEEP + spare, bool)

    def attended(self):
        return sorted(self.holders[self.live])

    def assign(self, scores):
        """Returns the slots to load, having checked what holds for every call."""
        before, loads = self.holders.copy(), np.full(self.KEEP, -1, np.int32)
        slots = _native.SparseSlots(self.holders.ctypes.data, self.live.ctypes.data, len(before))
        count = _native.sparse_assign(
            scores.ctypes.data, self.FIRST, self.END, self.KEEP, slots, loads.ctypes.data
        )
        held = self.holders[self.holders >= 0]
        assert len(set(held)) == len(held)
        assert len(set(self.attended()) & set(range(self.FIRST, self.END))) == self.KEEP
        assert self.live.sum() == self.KEEP
        assert sorted(loads[:count]) == np.flatnonzero(before != self.holders).tolist()
        assert self.live[loads[:count]].all()
        assert not set(self.holders[loads[:count]]) & set(before)
        return loads[:count]

    def best(self, scores):
        return reference.best(scores[self.FIRST :], self.FIRST, self.KEEP)


def changing_scores():
    return np.random.default_rng(0).integers(-6, 6, (60, Slots.END)).astype(np.float32)


def test_with_no_spare_slots_the_best_are_live_at_once():
    slots = Slots(spare=0)
    for scores in changing_scores():
        slots.assign(scores)
        assert slots.attended() == slots.best(scores)


@pytest.mark.parametrize("spare", [1, 2, 6, 9])
def test_with_spare_slots_no_load_lands_in_a_live_one_and_the_best_come_in_turn(spare):
    slots = Slots(spare)
    for scores in changing_scores():
        for _ in range(-(-Slots.KEEP // spare) if slots.live.any() else 1):
            was_live = slots.live.copy()
            assert not was_live[slots.assign(scores)].any()
        assert slots.attended() == slots.best(scores)


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_slots_emptied_by_failed_loads_are_filled_again(spare):
    slots = Slots(spare)
    for scores in changing_scores():
        failed = np.flatnonzero(slots.live)[:4]
        slots.holders[failed], slots.live[failed] = -1, False
        was_live = slots.live.copy()
        loads = slots.assign(scores)
        assert spare == 0 or not was_live[loads].any()
