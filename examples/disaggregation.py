"""Prefills in one vLLM at TP 2 and decodes in another at TP 1, behind vllm-router.

The two share nothing but a bucket of MinIO. `make disaggregation` runs this, on a CPU or two GPUs.
"""

import sys
import warnings
from contextlib import ExitStack, closing
from pathlib import Path

import openai

from harness.backends.s3 import S3
from harness.router import Router
from harness.server import Server, Service, StartError, quick_flags, ucm_flags
from harness.workspace import Workspace, temporary_workspace

MODEL = "openai-community/gpt2"  # small, and two ranks can split its 12 heads
DOCUMENT = Path(__file__).parent.parent / "LICENSE"
PROMPT = " ".join(DOCUMENT.read_text().split()[:600])
FLAGS = [*quick_flags(), "--block-size", "32"]

# The client frowns on plain completions, but GPT-2 cannot chat.
warnings.filterwarnings("ignore", category=DeprecationWarning, module=__name__)


def start_engine(name: str, ranks: int, workspace: Workspace, store: S3) -> Server:
    settings = workspace.settings(
        store_pipeline="Cache|S3",
        cache_buffer_capacity_gb="256MiB",
        unique_id=name,  # a pool of its own, as on another host
        **store.settings(),
    )
    flags = [*FLAGS, "--tensor-parallel-size", str(ranks), *ucm_flags(settings)]
    return Server(MODEL, flags, workspace.root / f"{name}.log", store.environment())


def stream(service: Service) -> str:
    direct = openai.DefaultHttpxClient(trust_env=False)
    text = ""
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none", http_client=direct) as client:
        for chunk in client.completions.create(
            model=MODEL, prompt=PROMPT, max_tokens=40, temperature=0, stream=True
        ):
            print(chunk.choices[0].text, end="", flush=True)
            text += chunk.choices[0].text
    print("\n")
    return text


def main() -> int:
    with temporary_workspace() as workspace, ExitStack() as stack:
        print(f"Starting one plain vLLM with {MODEL} ...", flush=True)
        with Server(MODEL, FLAGS, workspace.root / "plain.log") as plain:
            expected = stream(plain.wait_until_serving())

        print("Starting MinIO, a prefiller (TP 2), a decoder (TP 1) and the router ...", flush=True)
        store = stack.enter_context(closing(S3(workspace.root)))
        prefiller = stack.enter_context(start_engine("prefiller", 2, workspace, store))
        decoder = stack.enter_context(start_engine("decoder", 1, workspace, store))
        prefiller.wait_until_serving()
        decoder.wait_until_serving()
        router = stack.enter_context(Router(prefiller, decoder, workspace.root / "router.log"))
        text = stream(router.wait_until_serving())

        print("The decoder's log:")
        for line in decoder.log().splitlines():
            if "[UC]" in line and "request_id" in line:
                print(" ", line.partition("request_id: ")[2].partition(", ")[2])
        blocks = decoder.last_lookup().total
        loaded = sum(load.served.get("S3", 0) for load in decoder.loads() if not load.failed)

    print(f"\nThe decoder loaded {loaded} of the prompt's {blocks} full blocks from S3.")
    print("The answers match." if text == expected else "The answers differ.")
    return 0 if text == expected and loaded == blocks else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartError as error:
        sys.exit(str(error))
