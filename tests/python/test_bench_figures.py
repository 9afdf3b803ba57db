import pytest

from bench.common import results
from bench.common.figures import UCM, UCM_AGAIN, markdown_table, ratio_figure, speed_figure
from bench.common.trials import interleave
from bench.store.kv_buffer import SHAPES, KvBuffer

ONES = [1.0] * 5
NOISY = ([0.7, 0.8, 1.0, 1.1, 1.5], ONES)  # its quartiles reach a factor of 1.25


def test_a_ratio_is_of_pairs_so_that_drift_cancels():
    figure = ratio_figure("row", [2, 30, 400], [1, 100, 100], least=2)
    assert (figure.result, figure.met) == ("2.00 (1.15-3.00)", True)


@pytest.mark.parametrize(
    ("ratio", "inconclusive"), [(0.79, False), (0.81, True), (1.24, True), (1.26, False)]
)
def test_a_difference_inside_the_control_is_inconclusive(ratio, inconclusive):
    figure = ratio_figure("row", [ratio] * 5, ONES, control=NOISY)
    assert ("inconclusive" in markdown_table([figure])) == inconclusive


@pytest.mark.parametrize(
    ("ratio", "verdict"),
    [(1.5, "MISSED"), (1.9, "MISSED, within noise"), (2.1, "met, within noise"), (3, "met")],
)
def test_noise_is_noted_but_never_meets_a_target(ratio, verdict):
    figure = ratio_figure("row", [ratio] * 5, ONES, control=NOISY, least=2)
    assert f"| >= 2 {verdict} |" in markdown_table([figure])


def test_speed_is_against_the_fastest_peer_and_names_them_all():
    samples = {UCM: [1, 1], UCM_AGAIN: [0.1, 0.1], "slow": [4, 4], "quick": [0.5, 0.5]}
    figure = speed_figure("row", samples, least=0.9, size=10**9)
    assert (figure.result.split()[0], figure.met) == ("0.50", False)
    assert figure.detail == "UCM 1.00, slow 0.25, quick 2.00 GB/s, n=2"


def test_saved_figures_come_back_with_their_samples(tmp_path):
    figures = [ratio_figure("row", ONES, ONES, control=NOISY, most=1)]
    results.save(tmp_path, "section", figures)
    assert results.load(tmp_path) == {"section": figures}


def test_rounds_are_interleaved_and_the_first_is_thrown_away():
    clock = iter(range(100))
    samples = interleave(dict.fromkeys("ab", lambda: next(clock)), 8)
    pairs = list(zip(samples["a"], samples["b"], strict=True))
    assert [sorted(pair) for pair in pairs] == [[n, n + 1] for n in range(2, 18, 2)]
    assert {a < b for a, b in pairs} == {True, False}


def test_a_load_that_leaves_out_a_page_is_noticed():
    size = SHAPES["small"].with_size(0).size
    buffer = KvBuffer.create(size)
    buffer.target[:] = buffer.source
    assert buffer.target_matches(size)
    buffer.corrupt_target(size)
    buffer.target[:-4096] = buffer.source[:-4096]
    assert not buffer.target_matches(size)
    buffer.close()
