import contextlib
import random
import re
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from harness.server import Server

VOCABULARY = 512


def make_model(folder):
    """Small, but with weights large enough that wrong KV moves the logprobs."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.08,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, "t0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return folder


def prompt_of(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


@contextlib.contextmanager
def serving(model, flags, workspace, **environment):
    """Removes the server's pool afterwards, wherever it is, so the next start has only files."""
    log = workspace.root / "vllm.log"
    server = Server(str(model), flags, log, {"VLLM_SERVER_DEV_MODE": "1", **environment})
    try:
        with server:
            yield server.wait_until_serving()
    finally:
        for pool in re.findall(r"Cache: .* for this host in (\S+)", server.log()):
            Path(pool).unlink(missing_ok=True)


@dataclass
class Answer:
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int


def complete(server, prompt, max_tokens=4, **more):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    reply = server.post(
        "/v1/completions", {**body, "logprobs": 1, "return_token_ids": True, **more}
    )
    (choice,) = reply["choices"]
    cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], cached)


def assert_same(answer, cold_answer):
    assert answer.tokens == cold_answer.tokens
    assert answer.logprobs == pytest.approx(cold_answer.logprobs, abs=2e-4)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_records(workspace, count):
    eventually(lambda: len(workspace.records()) == count)
