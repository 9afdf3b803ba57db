import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import typer

from ucm._cli import options
from ucm._cli.local_server import (
    SMALL_MODEL,
    LocalServer,
    Lookup,
    has_gpu,
    quick_flags,
    require_vllm,
    ucm_flags,
)
from ucm._cli.terminal import CommandError, Exit, print_json, progress, remark, say
from ucm._cli.workspace import Workspace, temporary_workspace

_QUESTION = "In one sentence, what is this document about?"


@dataclass(frozen=True)
class Answer:
    seconds: float
    text: str
    lookup: Lookup
    from_disk: int  # blocks


def _licence() -> str:
    from importlib import metadata

    for file in metadata.files("ucm-kv") or ():
        if file.name == "LICENSE" and file.parts[0].endswith(".dist-info") and len(file.parts) <= 3:
            return file.read_text()
    raise CommandError("the demo asks about UCM's licence, which is missing: reinstall ucm-kv")


@contextmanager
def _step(title: str) -> Iterator[None]:
    started = time.monotonic()
    remark(f"{title} ...")
    with progress("", None):
        yield
    remark(f"  done in {time.monotonic() - started:.1f} s", "dim")


def _chat(server: LocalServer, message: str, max_tokens: int) -> tuple[float, str]:
    messages = [{"role": "user", "content": message}]
    body = {"messages": messages, "temperature": 0, "max_tokens": max_tokens}
    return server.stream("/v1/chat/completions", body)


def _start_and_ask(workspace: Workspace, model: str, document: str, title: str) -> Answer:
    settings = workspace.settings(cache_buffer_capacity_gb="512MiB")
    # Tokens past the last whole block are computed again, and a CPU's default block holds 128.
    flags = [*quick_flags(), "--block-size", "32", *ucm_flags(settings)]
    with LocalServer(model, flags, workspace.root / "vllm.log", {"VLLM_API_KEY": ""}) as server:
        with _step(title):
            server.wait_until_serving()
            _chat(server, "Hello", 2)  # an engine's first request is slow, cache or no cache
        with _step("Asking about the Apache licence"):
            seconds, text = _chat(server, f"{document}\n{_QUESTION}", 40)
        lookup = server.last_lookup()
        from_disk = server.last_load().get("Posix", 0) if lookup.external else 0
        return Answer(seconds, text, lookup, from_disk)


def _failure(cold: Answer, warm: Answer) -> str | None:
    if warm.text != cold.text:
        return "The answers differ."
    if warm.from_disk == 0 or warm.from_disk != warm.lookup.total - warm.lookup.local:
        return "The disk did not serve the whole prompt."
    return None


def _print(cold: Answer, warm: Answer, on_gpu: bool) -> None:
    say(f"\n{_QUESTION}")
    for name, answer in (("Before the restart", cold), ("After the restart", warm)):
        say(f"\n{name}: first token in {answer.seconds:.3f} s", "bold")
        say(f"  {answer.text.strip()}")
    say(f"\nUCM loaded {warm.from_disk} of the prompt's {warm.lookup.total} blocks from disk.")
    if failure := _failure(cold, warm):
        say(failure, "bold red")
        return
    speed_up = cold.seconds / warm.seconds
    say(f"The answers match, and the first token came {speed_up:.0f}x sooner.", "bold green")
    if not on_gpu:
        say("A CPU computes slowly, which flatters this ratio.")


def demo(
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A chat model. Else a small one from the hub."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Ask vLLM about a long document, restart it, and ask again."""
    require_vllm()
    model, document = model or SMALL_MODEL, _licence()
    titles = (
        f"Starting vLLM with {model} on the {'GPU' if has_gpu() else 'CPU'}",
        "Restarting vLLM, with nothing kept but UCM's files",
    )
    try:
        with temporary_workspace() as workspace:
            cold = _start_and_ask(workspace, model, document, titles[0])
            workspace.remove_pool()
            warm = _start_and_ask(workspace, model, document, titles[1])
    except RuntimeError as error:
        raise CommandError(
            f"{error}\nCheck --model, and run `ucm doctor`", Exit.UNREACHED
        ) from None
    if as_json:
        runs = {
            name: {"first_token_seconds": each.seconds, "text": each.text}
            for name, each in (("before_restart", cold), ("after_restart", warm))
        }
        blocks = {"blocks": warm.lookup.total, "blocks_from_disk": warm.from_disk}
        print_json({"model": model, **runs, **blocks, "failure": _failure(cold, warm)})
    else:
        _print(cold, warm, has_gpu())
    raise typer.Exit(Exit.PROBLEM if _failure(cold, warm) else Exit.OK)
