"""`make bench`. docs/reference/benchmarks.md gives the method."""

import argparse
import subprocess
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from bench.answers import request_layer, search, similar_hits
from bench.common import results
from bench.common.environments import PEERS, program
from bench.common.figures import Figure, markdown_table
from bench.common.options import Options
from bench.common.trials import say
from bench.engine import chat, first_token, hashing, pace, serving, slow_tier
from bench.sparse import attention, blend, methods, rerope
from bench.store import (
    cache_load,
    compression,
    device_calls,
    files,
    flood,
    lossy_error,
    remote_tiers,
    scale,
    sglang_files,
    shared_mount,
    trace_replay,
)
from bench.store.kv_buffer import SHAPES


def _replay(options: Options) -> list[Figure]:
    if not options.traces:
        return [Figure("Hits against LRU", "not run", detail="name a trace with --trace")]
    return [figure for trace in options.traces for figure in trace_replay.measure_all(trace)]


def _flood(options: Options) -> list[Figure]:
    if not options.traces:
        return [Figure("Hits in a flood", "not run", detail="name a trace with --trace")]
    return [figure for trace in options.traces for figure in flood.measure(trace)]


SECTIONS: dict[str, Callable[[Options], list[Figure]]] = {
    "cache": cache_load.measure,
    "device": lambda _: device_calls.measure(),
    "save": files.measure_saves,
    "load": files.measure_loads,
    "direct": files.measure_direct_loads,
    "pipeline": files.measure_pipeline,
    "sglang": sglang_files.measure,
    "compression": compression.measure,
    "lossy": lossy_error.measure,
    "lookup": files.measure_lookups,
    "hash": hashing.measure,
    "hash-media": hashing.measure_media,
    "s3": lambda options: remote_tiers.measure("S3", options),
    "valkey": lambda options: remote_tiers.measure("Valkey", options),
    "mooncake": lambda options: remote_tiers.measure("Mooncake", options),
    "shared-mount": lambda _: shared_mount.measure(),
    "trace": _replay,
    "flood": _flood,
    "scale": lambda _: scale.measure(),
    "first-token": first_token.measure,
    "pace": pace.measure,
    "serving": serving.measure,
    "chat": chat.measure,
    "slow-tier": lambda _: slow_tier.measure(),
    "sparse-quality": methods.measure_quality,
    "sparse-gains": methods.measure_gains,
    "sparse-attention": attention.measure,
    "blend": blend.measure,
    "rerope": rerope.measure,
    "similar": similar_hits.measure,
    "search": search.measure,
    "answers": request_layer.measure_hits,
    "drafts": request_layer.measure_drafts,
}
_LEGEND = """\
Against peers, a figure is UCM's speed over the fastest one's. The A/A control is the same ratio of
two identical set-ups, and a difference within its quartiles is inconclusive. A CPU computes slowly,
which flatters any cache against none."""


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; by default all")
    add("--results", type=Path, default=results.RESULTS, help="the folder for samples and plots")
    add("--report", action="store_true", help="measure nothing: print and plot what is saved")
    add("--rounds", type=_count, default=9, help="of a store's row; the quick rows take more")
    add("--mib", type=_count, default=1024, help="that a store moves in a round")
    add("--shape", choices=SHAPES, help="only blocks of this size")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting for UCM in the rows on files, in place of its default",
    )
    add(
        "--prompts",
        type=int,
        default=6,
        choices=range(2, 41),
        metavar="2..40",
        help="for the first token",
    )
    add("--repeats", type=_count, default=1, help="of an engine's restarts, rounds and turns")
    add(
        "--trace",
        type=Path,
        action="append",
        default=[],
        help="requests to replay, as `ucm replay` takes them",
    )
    add(
        "--text",
        type=Path,
        action="append",
        default=[],
        help="a file of 4,200 tokens or more, in place of the sparse methods' usual four",
    )
    add(
        "--pairs",
        type=Path,
        action="append",
        default=[],
        help="labelled pairs of sentences in PAWS's format, for similar hits",
    )
    arguments = parser.parse_intermixed_args()
    for section in arguments.sections:
        if section not in SECTIONS:
            parser.error(f"there is no section {section!r}: choose from {', '.join(SECTIONS)}")
    return arguments


def _print(section: str, figures: list[Figure]) -> None:
    notes = "".join(
        f"\n- {figure.name.strip()}: {figure.note}" for figure in figures if figure.note
    )
    print(f"\n## {section}\n\n{markdown_table(figures)}\n{notes}", flush=True)


def _measure(section: str, arguments: argparse.Namespace) -> bool:
    """A section that fails does not cost the others their run."""
    options = Options(
        rounds=arguments.rounds,
        size=arguments.mib << 20,
        shapes=[arguments.shape] if arguments.shape else list(SHAPES),
        settings=arguments.set,
        prompts=arguments.prompts,
        repeats=arguments.repeats,
        traces=arguments.trace,
        texts=arguments.text,
        pairs=arguments.pairs,
    )
    started = time.monotonic()
    try:
        figures = SECTIONS[section](options)
    except Exception:
        traceback.print_exc()
        return False
    results.save(arguments.results, section, figures)
    _print(section, figures)
    say(f"{section} took {time.monotonic() - started:.0f} s")
    return True


def main() -> None:
    arguments = _parse()
    sections = arguments.sections or list(SECTIONS)
    plot = [str(program(PEERS)), "-m", "bench.plots", str(arguments.results.resolve())]
    print(_LEGEND)
    failed = []
    if arguments.report:
        saved = results.load(arguments.results)
        for section in sections:
            _print(section, saved.get(section, [Figure(section, "not run")]))
    else:
        failed = [section for section in sections if not _measure(section, arguments)]
    subprocess.run(plot, cwd=results.ROOT, check=True)
    if failed:
        raise SystemExit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
