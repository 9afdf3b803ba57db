"""One vLLM, started by `ucm serve`, for all the commands that need a server."""

import json
import shutil

import pytest
import tokenizers
import transformers

from harness.cli import UCM, ucm, write_config
from harness.server import Server, quick_flags
from harness.workspace import temporary_workspace
from tests.engine.support import eventually, prompt_of
from ucm._cli.client import Client

KEY, OPERATOR_KEY = "sk-not-to-be-shown", "the-key-of-the-operator"
TEMPLATE = "{% for m in messages %}t{{ m.role | length }} {{ m.content }} {% endfor %}"


def text_of(seed, length):
    return " ".join(f"t{token}" for token in prompt_of(seed, length))


@pytest.fixture(scope="module")
def place():
    with temporary_workspace() as workspace:
        yield workspace


@pytest.fixture(scope="module")
def config(place):
    return write_config(place, cache_buffer_capacity_gb="128MiB")


@pytest.fixture(scope="module")
def server(model, place, config):
    folder = shutil.copytree(model, place.root / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    flags = [
        *quick_flags(),
        *("--config", str(config), "--served-model-name", "tiny", "--api-key", KEY),
        *("--block-size", "128", "--no-enable-prefix-caching", "--enable-prompt-tokens-details"),
    ]
    environment = {"UCM_OPERATOR_KEY": OPERATOR_KEY}
    with Server(str(folder), flags, place.root / "vllm.log", environment, UCM) as started:
        yield started.wait_until_serving()


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", KEY)


def stored(config):
    models = ucm("stat", "--json", "--config", config).tiers["Posix"]["models"]
    return sum(each["records"] for each in models if "tiny" in each["names"])


@pytest.mark.parametrize("role", ["prompt", "system", "user"])
def test_a_warmed_document_hits_until_its_model_is_purged(server, config, tmp_path, role):
    def warm():
        outcome = ucm("warm", tmp_path, "--as", role, "--url", f"{server.url}/v1/", "--json")
        assert outcome.code == 0
        return outcome.json["documents"][0]["tokens"], server.last_lookup().external

    (tmp_path / "document.txt").write_text(text_of(role, 300))
    tokens, before = {"prompt": 300, "user": 301, "system": 303}[role], stored(config)
    assert warm() == (tokens, 0)
    eventually(lambda: stored(config) == before + 2)
    assert warm() == (tokens, 2)
    assert ucm("verify", "--config", config).code == 0
    assert ucm("purge", "--model", "tiny", "--yes", "--config", config).code == 0
    assert warm() == (tokens, 0)
    eventually(lambda: stored(config) == 2)


def test_warm_reports_what_the_server_pinned(server):
    def pin(length, *flags):
        text = text_of(length, length).encode()
        return ucm("warm", "--pin", *flags, "--url", server.url, stdin=text)

    too_short = pin(20)
    assert too_short.code == 1
    assert "Not pinned" in too_short.out
    outcome = pin(300, "5", "--json")
    pinned = outcome.json["documents"][0]["pinned_tokens"]
    assert (outcome.code, pinned) in [(0, 256), (1, None)]


def test_only_the_operator_pins_without_end_also_with_no_request_layer(server, monkeypatch):
    def warm():
        return ucm("warm", "--pin", "--cache-salt", "s", "--url", server.url, stdin=text.encode())

    def look_up():
        return operator.post("/ucm/lookup", {"prompt": text, "cache_salt": "s"})

    def pins():
        return operator.get(f"/ucm/pins?tag={look_up()['tag']}")["pins"]

    text, operator = (
        text_of("kept", 300),
        Client(server.url, None, {"X-UCM-Operator-Key": OPERATOR_KEY}),
    )
    assert "Pinned for only 3,600 s" in warm().out
    monkeypatch.setenv("UCM_OPERATOR_KEY", f"{OPERATOR_KEY}-2")
    assert "correct or drop the operator's key" in warm().err
    monkeypatch.setenv("UCM_OPERATOR_KEY", OPERATOR_KEY)
    assert "Pinned for only" not in warm().out
    assert {each["by"]: each["seconds_left"] is None for each in pins()} == {
        "client": False,
        "operator": True,
    }
    eventually(lambda: look_up()["engines"][0]["tiers"] == {"Cache": 256, "Posix": 0})
    assert operator.post("/ucm/erase", {"cache_salt": "s"})["records"]["Cache"] == 2
    assert (pins(), look_up()["engines"][0]["ucm_tokens"]) == ([], 0)
    assert OPERATOR_KEY not in server.log()


def test_warm_goes_on_past_a_refused_document_and_never_shows_a_key(server, tmp_path):
    (tmp_path / "a").write_text(text_of(1, 3000))
    (tmp_path / "b").write_text(text_of(2, 30))
    outcome = ucm("warm", tmp_path, "--url", server.url)
    assert outcome.code == 1
    assert "HTTP 400" in outcome.out
    assert "Sent 1 of 2 documents, 30 tokens" in outcome.out
    denied = ucm("warm", tmp_path, "--url", server.url, "--api-key", f"{KEY}-2")
    assert denied.code == 3
    assert "give its key in --api-key" in denied.err
    assert KEY not in outcome.out + outcome.err + denied.out + denied.err
    assert "the server has tiny" in ucm("warm", tmp_path, "--url", server.url, "--model", "x").err


def test_a_live_replay_shares_the_prefixes_that_its_trace_does(server, config):
    def replay(*chains):
        entries = [{"hash_ids": ids, "input_length": 128 * len(ids) - 9} for ids in chains]
        entries = [
            {**each, "timestamp": 10**6 + at, "output_length": 2} for at, each in enumerate(entries)
        ]
        flags = ["--url", server.url, "--block-tokens", 128, "--json"]
        return ucm("replay", "-", *flags, stdin=json.dumps(entries).encode())

    before = stored(config)
    assert not replay([1, 2, 3]).json["cached_tokens"]
    eventually(lambda: stored(config) >= before + 2)
    outcome = replay([1, 2, 3], [1, 5], [*range(40)])
    result = outcome.json
    assert (outcome.code, result["answered"], result["too_long"]) == (0, 2, 1)
    assert (result["prompt_tokens"], result["cached_tokens"]) == (375 + 247, 256 + 128)
    assert 0 < result["first_token_seconds"]["p50"] <= result["first_token_seconds"]["p99"]


def test_a_pin_of_true_in_vllm_xargs_lasts_as_long_as_is_allowed(server):
    body = {"prompt": prompt_of("xargs", 200), "max_tokens": 1, "vllm_xargs": {"ucm_pin": True}}
    reply = Client(server.url, KEY).post("/v1/completions", body)
    assert reply["kv_transfer_params"]["ucm_pinned_seconds"] == 3600
