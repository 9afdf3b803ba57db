"""One life of vLLM's offline engine, in a process of its own that starts in seconds.

Most of `vllm serve`'s start is imports, in each of its processes. Here all are forks of one process
that has made them.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import tempfile
import traceback
from pathlib import Path

import torch
import vllm
from vllm.lora.request import LoRARequest

from harness.server import has_gpu, ucm_flags
from tests.engine.support import Answer, eventually, settings_of

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.engine.preloaded"])
_REPLY_SECONDS = 900
_QUICK = {
    "enforce_eager": True,
    "dtype": "float32",
    "block_size": 32,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 64 << 20,
    **({"gpu_memory_utilization": 0.2} if has_gpu() else {}),
}


class EngineError(RuntimeError):
    """Holds the engine's traceback and the end of its log."""


def _live(pipe, log, environment, arguments):
    os.setsid()
    with log.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # or it overrides the arguments
    os.environ.update(environment)
    torch._dynamo.config.disable = arguments["enforce_eager"]  # as EAGER does for a server
    try:
        llm = arguments.pop("maker", vllm.LLM)(**arguments)
        while True:
            function, *given = pipe.recv()
            pipe.send((function(llm, *given), None))
    except EOFError:
        os.killpg(0, signal.SIGKILL)  # the tests have died
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def greedy(max_tokens=4, **more):
    return vllm.SamplingParams(
        max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0, **more
    )


def answer_of(output):
    (choice,) = output.outputs
    tokens = list(choice.token_ids)
    logprobs = [step[token].logprob for token, step in zip(tokens, choice.logprobs, strict=True)]
    return Answer(tokens, logprobs, output.num_cached_tokens)


def generate(llm, prompt, max_tokens=4, adapter=None):
    """`prompt` is token ids or one of vLLM's prompts; `adapter` a name, a number and a path."""
    (output,) = llm.generate(
        {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt,
        greedy(max_tokens),
        lora_request=adapter and LoRARequest(*adapter),
        use_tqdm=False,
    )
    return answer_of(output)


def _reset(llm):
    return llm.reset_prefix_cache()


def _shut_down(llm):
    getattr(llm, "llm_engine", llm).engine_core.shutdown()


class Engine:
    def __init__(self, pipe, log):
        self._pipe = pipe
        self._log = log

    def log(self):
        return self._log.read_text(errors="replace")

    def run(self, function, *arguments):
        """Calls `function(llm, *arguments)` in the engine's process."""
        with contextlib.suppress(BrokenPipeError):  # the reply then says why
            self._pipe.send((function, *arguments))
        result, failure = None, "the engine does not answer"
        with contextlib.suppress(EOFError, ConnectionResetError):
            if self._pipe.poll(_REPLY_SECONDS):
                result, failure = self._pipe.recv()
        if failure:
            raise EngineError(f"{failure}\nIts log ends:\n{self.log()[-6000:]}")
        return result

    def complete(self, prompt, max_tokens=4, adapter=None):
        """Leaves vLLM's own cache empty, so that whatever is cached comes from UCM."""
        answer = self.run(generate, prompt, max_tokens, adapter)
        self.reset_prefix_cache()
        return answer

    def reset_prefix_cache(self):
        eventually(lambda: self.run(_reset))


@contextlib.contextmanager
def running(model, workspace=None, *, apart=False, settings=None, environment=None, **arguments):
    """With a workspace the engine has UCM, and leaves only the store's files there.

    If `apart`, the scheduler and the workers have processes of their own, as in a server.
    """
    arguments = {"model": str(model), **_QUICK, **arguments}
    if workspace:
        settings = settings_of(workspace, cache_buffer_capacity_gb="64MiB") | (settings or {})
        arguments["kv_transfer_config"] = json.loads(ucm_flags(settings)[1])
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(apart)),
        "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"],
        **(environment or {}),
    }
    with tempfile.NamedTemporaryFile() as log:
        ours, theirs = _PROCESSES.Pipe()
        life = (theirs, Path(log.name), environment, arguments)
        process = _PROCESSES.Process(target=_live, args=life)
        process.start()
        theirs.close()
        try:
            engine = Engine(ours, Path(log.name))
            yield engine
            engine.run(_shut_down)
        finally:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            ours.close()
    if workspace:
        workspace.remove_pool()
