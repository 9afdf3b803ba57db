"""docs/guides/customers.md, with its own config and commands, on two servers and one bucket."""

import contextlib
import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from harness.backends.s3 import BUCKET, S3
from harness.cli import UCM
from harness.server import quick_flags, ucm_flags
from harness.workspace import temporary_workspace
from tests.engine.chatting import make_chat_model
from tests.engine.support import eventually, serving

GUIDE = (Path(__file__).parents[2] / "docs/guides/customers.md").read_text()
MAKE_KEYS, ASK, LOOK_UP, STAT, ERASE = re.findall(r"```sh\n(.*?)```", GUIDE, re.S)
(CONFIG,) = re.findall(r"```yaml\n(.*?)```", GUIDE, re.S)
SAMPLE_BYTES = 48


def question_of(tenant):
    return " ".join(map(str, random.Random(tenant).sample(range(1000), 100)))


class Host:
    def __init__(self, workspace, bucket):
        self.workspace, self.root = workspace, workspace.root
        self.environment = bucket.environment()
        (self.root / "ucm.yaml").write_text(
            self.here(CONFIG)
            + f"s3_endpoint: {bucket.settings()['s3_endpoint']}\n"
            + f"cache_directory: {workspace.pools}\n"
            + "cache_buffer_capacity_gb: 32MiB\nrecompute_if_faster: false\n"
        )

    def here(self, text):
        return re.sub("/etc/ucm|/var/lib/ucm", str(self.root), text)

    def serving(self, model):
        config = ucm_flags({"UCM_CONFIG_FILE": str(self.root / "ucm.yaml")})
        flags = [*quick_flags(), *config, "--enable-prompt-tokens-details", "--block-size", "128"]
        return serving(model, flags, self.workspace, forks=True, **self.environment)

    def run(self, command):
        variables = {**os.environ, **self.environment, "PATH": f"{UCM.parent}:{os.environ['PATH']}"}
        shell = ["sh", "-c", self.here(command)]
        return subprocess.check_output(shell, cwd=self.root, env=variables, text=True)

    def send(self, command, tenant, temperature=0):
        messages = [{"role": "user", "content": question_of(tenant)}]
        body = {"messages": messages, "temperature": temperature, "max_tokens": 4}
        (request := self.root / "request.json").write_text(json.dumps(body))
        command = command.replace("http://127.0.0.1:8000", self.server.url).replace("acme", tenant)
        reply = json.loads(self.run(command))
        request.unlink()
        return reply

    def hit_tokens(self, tenant, temperature=0):
        """Only UCM's. Above temperature 0, no stored answer serves."""
        self.server.reset_prefix_cache()
        self.reply = self.send(ASK, tenant, temperature)
        return (self.reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def records(self, tenant):
        tiers = json.loads(self.run(f"{STAT.replace('acme', tenant).strip()} --json"))["tiers"]
        return [sum(each["records"] for each in tier["models"]) for tier in tiers]

    def contents(self):
        for folder in self.root, self.workspace.pools:
            for parent, _, names in os.walk(folder):
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        yield Path(parent, name), Path(parent, name).read_bytes()


@pytest.fixture
def bucket(workspace):
    with contextlib.closing(S3(workspace.root)) as made:
        yield made


@pytest.fixture
def hosts(bucket, tmp_path):
    model = make_chat_model(tmp_path)
    with contextlib.ExitStack() as stack:
        one, other = (Host(stack.enter_context(temporary_workspace()), bucket) for _ in range(2))
        one.run(f"{MAKE_KEYS}cp /etc/ucm/keys /etc/ucm/operator.key {other.root}")
        for host in one, other:
            host.server = stack.enter_context(host.serving(model))
        yield one, other


def everything(hosts, bucket):
    found = {path: data for host in hosts for path, data in host.contents()}
    for key in bucket.keys():  # noqa: SIM118
        with contextlib.suppress(bucket.boto.exceptions.NoSuchKey):
            found[key] = bucket.boto.get_object(Bucket=BUCKET, Key=key)["Body"].read()
    return found


def samples_of(data, stride):
    """KV and ciphertext, rather than text, counters or zeros."""
    pieces = (data[at : at + SAMPLE_BYTES] for at in range(stride, len(data), stride))
    return [piece for piece in pieces if len(set(piece)) > 32 and not piece.isascii()]


def places_with(samples, contents):
    return {place for place, data in contents.items() if any(each in data for each in samples)}


def test_an_erased_customer_leaves_no_bytes_and_the_other_still_hits(hosts, bucket):
    one, other = hosts

    def ask_both(tenant):
        assert one.hit_tokens(tenant) == 0
        eventually(lambda: other.send(LOOK_UP, tenant)["engines"][0]["ucm_tokens"] == 384)
        assert other.hit_tokens(tenant) == 384
        eventually(lambda: one.records(tenant) == other.records(tenant) == [3, 3, 3])
        return everything(hosts, bucket)

    before, after = ask_both("globex"), ask_both("acme")
    records = {place for place in after.keys() - before.keys() if len(after[place]) > 100_000}
    pools = {pool for host in hosts for pool in host.workspace.pools.glob("ucm-pool-*")}
    assert (len(records), len(pools)) == (9, 2)
    samples = {each for place in records | pools for each in samples_of(after[place], 50_021)}
    samples = {each for each in samples if not places_with([each], before)}
    assert places_with(samples, after) == records | pools
    answer = one.reply["choices"][0]["message"]["content"].encode()
    holders = {each.parent for each in places_with([answer], everything(hosts, bucket))}
    assert holders == {one.root, other.root}
    samples.add(answer)

    one.run(ERASE)
    here = (one.root, one.workspace.pools, Path("prod"))
    left = places_with(samples, everything(hosts, bucket))
    assert not [place for place in left if any(map(Path(place).is_relative_to, here))]
    eventually(lambda: not places_with(samples, everything(hosts, bucket)))

    secrets = [(one.root / name).read_bytes().strip() for name in ("keys", "operator.key")]
    holders = places_with([b"acme", *secrets], everything(hosts, bucket))
    assert {Path(each).name for each in holders} == {"keys", "operator.key"}
    for host in hosts:
        assert host.records("acme") == [0, 0, 0]
        assert host.records("globex") == [3, 3, 3]
        assert host.hit_tokens("globex", temperature=1) == 384
    assert other.hit_tokens("acme") == 0
