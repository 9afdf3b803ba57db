"""Asks vLLM about a long document, restarts it, and asks again. `make demo` runs this."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from harness.server import SMALL_MODEL, Lookup, Server, StartError, has_gpu, quick_flags, ucm_flags
from harness.workspace import Workspace, temporary_workspace

DOCUMENT = Path(__file__).parent.parent / "LICENSE"
QUESTION = "In one sentence, what is this document about?"

console = Console(highlight=False, markup=False, soft_wrap=True)


@dataclass(frozen=True)
class Answer:
    seconds: float
    text: str
    lookup: Lookup
    tiers: dict[str, int]


@contextmanager
def step(title: str) -> Iterator[None]:
    started = time.monotonic()
    if not console.is_terminal:
        console.print(f"{title} ...")
    with console.status(title):
        yield
    console.print(f"{title}: done in {time.monotonic() - started:.1f} s", style="dim")


def chat(server: Server, message: str, max_tokens: int) -> tuple[float, str]:
    messages = [{"role": "user", "content": message}]
    body = {"messages": messages, "temperature": 0, "max_tokens": max_tokens}
    return server.stream("/v1/chat/completions", body)


def start_and_ask(workspace: Workspace, title: str) -> Answer:
    settings = workspace.settings(cache_buffer_capacity_gb="512MiB")
    # Tokens past the last whole block are computed again, and a CPU's default block holds 128.
    flags = [*quick_flags(), "--block-size", "32", *ucm_flags(settings)]
    with Server(SMALL_MODEL, flags, workspace.root / "vllm.log") as server:
        with step(title):
            server.wait_until_serving()
            chat(server, "Hello", 2)  # an engine's first request is slow, cache or no cache
        with step("Asking about the Apache licence"):
            seconds, text = chat(server, f"{DOCUMENT.read_text()}\n{QUESTION}", 40)
        lookup = server.last_lookup()
        return Answer(seconds, text, lookup, server.last_load() if lookup.external else {})


def main() -> int:
    hardware = "GPU" if has_gpu() else "CPU"
    with temporary_workspace() as workspace:
        cold = start_and_ask(workspace, f"Starting vLLM with {SMALL_MODEL} on the {hardware}")
        workspace.remove_pool()
        warm = start_and_ask(workspace, "Restarting vLLM, with nothing kept but UCM's files")

    from_disk = warm.tiers.get("Posix", 0)
    console.print(f"\n{QUESTION}")
    for name, answer in (("Before the restart", cold), ("After the restart", warm)):
        console.print(f"\n{name}: first token in {answer.seconds:.3f} s", style="bold")
        console.print(f"  {answer.text.strip()}")
    console.print(f"\nUCM loaded {from_disk} of the prompt's {warm.lookup.total} blocks from disk.")
    if warm.text != cold.text:
        console.print("The answers differ.", style="bold red")
        return 1
    if from_disk == 0 or from_disk != warm.lookup.total - warm.lookup.local:
        console.print("The disk did not serve the whole prompt.", style="bold red")
        return 1
    speed_up = cold.seconds / warm.seconds
    console.print(
        f"The answers match, and the first token came {speed_up:.0f}x sooner.", style="bold green"
    )
    if not has_gpu():
        console.print("A CPU computes slowly, which flatters this ratio.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartError as error:
        sys.exit(str(error))
