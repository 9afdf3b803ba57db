import contextlib
import os
import random
import re
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.models import VOCABULARY
from harness.server import Service

PAGE = 64
FLAGS = """
    --device cpu --attention-backend torch_native --dtype float32 --max-total-tokens 8192
    --context-length 2048 --max-running-requests 4 --skip-tokenizer-init --skip-server-warmup
    --disable-overlap-schedule --sleep-on-idle --hicache-io-backend direct
    --hicache-mem-layout page_first_direct --hicache-storage-prefetch-policy wait_complete
    --admin-api-key admin --disable-custom-all-reduce
""".split()  # noqa: SIM905
MODELS = Path(find_spec("sglang").origin).parent / "srt/models"
ENVIRONMENT = {
    # Importing them all is a third of a start.
    "SGLANG_DISABLED_MODEL_ARCHS": ",".join(
        {each.stem for each in MODELS.glob("*.py")} - {"llama", "mellum", "deepseek_v2"}
    ),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # it wants a NUMA node for each rank, but binds none here
    "SGLANG_NCCL_SO_PATH": "none",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_COMPILE_DISABLE": "1",
    "PYTHONPATH": str(Path(__file__).parents[1] / "engine/thrift"),
}
UCM_SERVE = [sys.executable, "-m", "ucm", "serve", "--engine", "sglang"]


def prompt_of(seed, length=1000):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@dataclass
class Answer:
    tokens: list[int]
    logprobs: list[float]
    loaded: int


def assert_answer(answer, cold, loaded):
    assert (answer.tokens, answer.loaded) == (cold.tokens, loaded)
    assert answer.logprobs == pytest.approx(cold.logprobs, abs=2e-4)


class Server(Service):
    def ask(self, prompt, **more):
        sampling = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **more}
        info = self.post("/generate", body)["meta_info"]
        logprobs, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        loaded = (info.get("cached_tokens_details") or {}).get("storage", 0)
        return Answer(list(tokens), list(logprobs), loaded)

    def flush(self):
        """Waits for SGLang's saves, and leaves only what UCM has."""
        self._request("POST", "/flush_cache?timeout=60", {}).close()

    def ask_anew(self, prompt, **more):
        self.flush()
        return self.ask(prompt, **more)

    def metric(self, name, label=""):
        pattern = rf"^ucm:{name}\w*{{.*{label}.*}} (\S+)$"
        return sum(map(float, re.findall(pattern, self.read("/metrics").decode(), re.MULTILINE)))


@contextlib.contextmanager
def serving(command, workspace, **environment):
    """Removes the server's pool afterwards, so the next start has only files."""
    environment = {**os.environ, **ENVIRONMENT, **environment}
    server = Server("SGLang", [*map(str, command), *FLAGS], workspace.root / "log", environment)
    server._headers["Authorization"] = "Bearer admin"
    try:
        yield server.wait_until_serving()
    finally:
        print(server.log()[-6000:])  # pytest shows it if the test fails
        server.kill()
        workspace.remove_pool()
