"""Mixed traffic on a real vLLM with UCM, while faults of its store come and go. Every answer is
compared with that of a vLLM without it."""

import argparse
import math
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.common.trials import say
from harness.faults import Faults
from harness.models import KINDS, make_model
from harness.server import Server, quick_flags, ucm_flags
from harness.workspace import Workspace, temporary_workspace
from tests.soak.corpus import BLOCK_TOKENS, MAX_TOKENS, Conversation, Verdict, make_corpus
from tests.soak.faults import DEADLINE_SECONDS, FaultInjector, spoil_cache
from tests.soak.traffic import ABANDONED, Traffic
from tests.soak.usage import MIB, DiskMonitor, Usage, usage_by_process

_CLIENTS = 8
_ROUNDS, _WARM_UP_ROUNDS = 10, 3
_CACHE_BYTES, _DISK_BYTES, _DISK_EXCESS = 16 * MIB, 64 * MIB, 1.15
_FLAGS = [
    *quick_flags(),
    *("--dtype", "float32", "--block-size", str(BLOCK_TOKENS)),
    *("--max-model-len", str(MAX_TOKENS), "--max-num-batched-tokens", "400"),
]
# Without these, vLLM's CPU worker grows by hundreds of MiB as it meets batches of new sizes, with
# or without UCM, which would hide a leak.
_STEADY_MEMORY = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "MALLOC_MMAP_THRESHOLD_": "131072"}

Task = Callable[[threading.Event], None]


class _Soak:
    def __init__(
        self,
        server: Server,
        workspace: Workspace,
        shim: Faults,
        corpus: list[Conversation],
        seed: int,
    ) -> None:
        self._server = server
        self._traffic = Traffic(server, corpus, seed)
        self._injector = FaultInjector(workspace, shim, seed)
        self._disk = DiskMonitor(workspace)
        self._usage: list[dict[str, Usage]] = []
        self._preemptions = 0
        self._server_failure: str | None = None

    def run(self, minutes: float, more_tasks: list[Task]) -> None:
        """After each round the server is idle, so that all its blocks must be free, and its use
        of memory and descriptors can be compared."""
        tasks = [self._traffic.run_client] * _CLIENTS + [self._injector.run, self._disk.run]
        started = time.monotonic()
        for _ in range(_ROUNDS):
            _run_together([*tasks, *more_tasks], minutes * 60 / _ROUNDS)
            try:
                self._server.reset_prefix_cache()
                self._preemptions = int(self._server.metric("num_preemptions_total"))
            except (OSError, RuntimeError) as error:
                self._server_failure = f"the server failed: {error}"
                return
            self._usage.append(usage_by_process(self._server))
            say(f"{(time.monotonic() - started) / 60:5.1f} min: {self._progress()}")

    def report(self) -> str:
        traffic, faults, disk = self._traffic, self._injector, self._disk
        rows = {
            "Requests": f"{traffic.requests:,}",
            "  right": f"{traffic.verdicts[Verdict.RIGHT]:,}"
            f" (logprobs within {traffic.largest_difference:.1e})",
            "  right up to a near-tie": f"{traffic.verdicts[Verdict.NEAR_TIE]:,}",
            "  abandoned by the client": f"{traffic.abandoned:,}",
            "  wrong": f"{len(traffic.wrong):,}",
            "  failed": f"{len(traffic.failures):,}",
            "Preemptions": f"{self._preemptions:,}",
            **{f"Blocks loaded from {tier}": f"{count:,}" for tier, count in self._hits().items()},
            "Failed loads": f"{self._failed_loads():,} of {len(self._server.loads()):,}",
            "Faults: episodes, calls or files": "",
            **{
                f"  {k}": f"{n}, {faults.affected[k]:,}" for k, n in sorted(faults.episodes.items())
            },
            "Records seen to come and go": f"{disk.records_added:,} and {disk.records_removed:,}",
            "Most disk use": f"{disk.peak_bytes / _DISK_BYTES:.3f} of {_DISK_BYTES // MIB} MiB",
        }
        for name, (early, late) in self._early_and_late().items():
            rows[f"{name}, early to late"] = (
                f"{early.private_bytes / MIB:.1f} to {late.private_bytes / MIB:.1f} MiB private, "
                f"{early.descriptors} to {late.descriptors} descriptors, "
                f"{early.threads} to {late.threads} threads"
            )
        width = max(map(len, rows))
        return "\n".join(f"{name:{width}}  {value}".rstrip() for name, value in rows.items())

    def problems(self) -> list[str]:
        problems = [f"wrong answer to {each}" for each in self._traffic.wrong[:5]]
        problems += [f"failed request {each}" for each in self._traffic.failures[:5]]
        if self._server_failure:
            problems.append(self._server_failure)
        for name, (early, late) in self._early_and_late().items():
            if late.has_grown_from(early):
                problems.append(f"{name} grew")
        if self._disk.peak_bytes > _DISK_EXCESS * _DISK_BYTES:
            problems.append(f"disk use passed {_DISK_EXCESS} of its budget")
        needed = {
            "hit in Cache": self._hits()["Cache"],
            "hit in Posix": self._hits()["Posix"],
            "failed load": self._failed_loads(),
            "preemption": self._preemptions,
        }
        return problems + [
            f"there was no {what}, so the run proves too little"
            for what, count in needed.items()
            if not count
        ]

    def _progress(self) -> str:
        traffic, hits = self._traffic, self._hits()
        memory = "+".join(f"{each.private_bytes / MIB:.0f}" for each in self._usage[-1].values())
        return (
            f"{traffic.requests:,} requests, {len(traffic.wrong)} wrong, "
            f"{len(traffic.failures)} failed; {hits['Cache']:,} blocks from Cache, "
            f"{hits['Posix']:,} from Posix; {self._failed_loads():,} failed loads; "
            f"{self._disk.records_added:,} records written; {memory} MiB"
        )

    def _hits(self) -> Counter[str]:
        """Blocks, of all KV-cache groups, by tier."""
        return sum((Counter(load.served) for load in self._server.loads()), Counter())

    def _failed_loads(self) -> int:
        """A load that is cancelled for a client that left has not failed."""
        return sum(load.failed for load in self._server.loads() if ABANDONED not in load.request_id)

    def _early_and_late(self) -> dict[str, tuple[Usage, Usage]]:
        if len(self._usage) <= _WARM_UP_ROUNDS:
            return {}
        early, late = self._usage[_WARM_UP_ROUNDS - 1], self._usage[-1]
        return {name: (early[name], late[name]) for name in early}


def _run_together(tasks: list[Task], seconds: float) -> None:
    stop = threading.Event()
    with ThreadPoolExecutor(len(tasks)) as threads:
        running = [threads.submit(task, stop) for task in tasks]
        try:
            time.sleep(seconds)
        finally:
            stop.set()
    for task in running:
        task.result()


def _ucm_server(model: str, workspace: Workspace, shim: Faults) -> Server:
    settings = workspace.settings(
        cache_buffer_capacity_gb=f"{_CACHE_BYTES}B",
        posix_capacity_gb=f"{_DISK_BYTES}B",
        timeout_ms=DEADLINE_SECONDS * 1000,
        io_direct=True,
    ) | {"recompute_if_faster": False}  # or its tiny model would seldom load
    flags = [*_FLAGS, "--num-gpu-blocks-override", "80", *ucm_flags(settings)]
    environment = {
        **shim.environment,
        **_STEADY_MEMORY,
        "VLLM_SERVER_DEV_MODE": "1",
        "XDG_CACHE_HOME": str(workspace.root),
    }
    return Server(model, flags, workspace.root / "ucm.log", environment)


def _minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is no length of a run: give a number above 0")
    return float(text)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=_minutes, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the traffic and the faults")
    parser.add_argument("--model", choices=KINDS, default="dense", help="a tiny generated one")
    parser.add_argument(
        "--spoil-cache",
        action="store_true",
        help="a control that must fail: overwrite KV where no checksum looks",
    )
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    with temporary_workspace() as workspace:
        model = str(make_model(workspace.root / "model", arguments.model))
        shim = Faults(workspace)
        cold_flags = [*_FLAGS, "--no-enable-prefix-caching"]
        say("Starting a server with UCM and one without")
        with _ucm_server(model, workspace, shim) as server:
            with Server(model, cold_flags, workspace.root / "cold.log") as cold:
                cold.wait_until_serving()
                say("Taking the cold answers")
                corpus = make_corpus(cold, arguments.seed)
            soak = _Soak(server.wait_until_serving(), workspace, shim, corpus, arguments.seed)
            say(f"Soaking for {arguments.minutes:g} minutes")
            control: list[Task] = [partial(spoil_cache, workspace)] if arguments.spoil_cache else []
            soak.run(arguments.minutes, control)
        print(
            f"\nThe {arguments.model} model, {arguments.minutes:g} minutes, seed {arguments.seed}"
        )
        print(soak.report())
        if not (problems := soak.problems()):
            print("Passed.")
            return 0
        with tempfile.NamedTemporaryFile(
            "w", prefix="ucm-soak-", suffix=".log", delete=False
        ) as log:
            log.write(server.log())
        print(*(f"FAILED: {problem}" for problem in problems), sep="\n")
        print(f"The server's log is in {log.name}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
