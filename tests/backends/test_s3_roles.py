"""AWS's chain of credentials. Stand-ins hand out keys that the real server has made."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading

import pytest
from botocore.credentials import ContainerProvider

from harness.backends.base import require_loopback_only
from harness.backends.s3 import REGION, S3
from harness.cli import ucm
from tests.backends.aws_services import METADATA_TOKEN, AwsServices, refusal
from tests.backends.s3_relay import Relay
from tests.backends.support import Prompt, eventually, native_settings
from tests.backends.test_s3_access import (
    HIDDEN,
    KEYS,
    assert_round_trips,
    set_all,
    temporary_keys,
)
from ucm._bridge import aws_chain, s3_credentials
from ucm._bridge.aws_chain import Keys
from ucm._errors import BadInputError
from ucm._inspection.erasure_logs import RemoteLog
from ucm._inspection.scan import tiers_of

BACKEND = S3

ROLE = "arn:aws:iam::123456789012:role/engine"


def new_keys(backend):
    return tuple(temporary_keys(backend, "s3:*").values())


@pytest.fixture
def services(backend, tmp_path, monkeypatch):
    """No source is chosen yet, and instance metadata is still switched off."""
    monkeypatch.setattr(aws_chain, "REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(s3_credentials, "POLL_SECONDS", 0.02)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with contextlib.closing(AwsServices(new_keys(backend))) as made:
        variables = {
            "AWS_ENDPOINT_URL_STS": made.url,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": made.url,
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
            "no_proxy": "127.0.0.1",
        }
        set_all(monkeypatch, variables)
        yield made


@pytest.fixture
def fleet(services, fleet):
    """Its stores close before the variables that lead to the stand-ins are unset."""
    yield fleet
    fleet.close()
    for thread in threading.enumerate():
        if thread.name == "ucm-credentials":
            thread.join(30)
            assert not thread.is_alive()


@pytest.fixture
def relay(backend):
    with contextlib.closing(Relay(backend.port)) as made:
        yield made


@pytest.fixture
def web_identity(services, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("of-the-pod")
    variables = {"AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"), "AWS_ROLE_ARN": ROLE}
    set_all(monkeypatch, variables)
    proof = {"RoleArn": ROLE, "WebIdentityToken": "of-the-pod"}
    return lambda call: proof.items() <= call.form.items()


@pytest.fixture
def pod_identity(services, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("of-the-pod")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{services.url}/v1/credentials")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    return lambda call: call.headers["Authorization"] == "of-the-pod"


@pytest.fixture
def instance_role(pod_identity, monkeypatch):
    """All three endpoints are the stand-in's. The container's would come first, so it is passed."""
    require_loopback_only()
    monkeypatch.setattr(ContainerProvider, "load", lambda _: None)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    return lambda call: call.headers["x-aws-ec2-metadata-token"] == METADATA_TOKEN


@pytest.fixture
def assumed_role(services, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text("[base]\n" + KEYS.format(id="BASE", secret="base"))
    (tmp_path / "config").write_text(f"[profile kv]\nrole_arn = {ROLE}\nsource_profile = base\n")
    monkeypatch.setenv("AWS_PROFILE", "kv")
    return lambda call: (
        call.name == "AssumeRole"
        and "Credential=BASE/" in call.headers["Authorization"]
        and f"/{REGION}/sts/" in call.headers["Authorization"]
    )


def signer(store, relay):
    """The id of the key that signs a lookup now."""
    Prompt(1).hits(store)
    return relay.requests[-1].headers["Authorization"].split("Credential=")[1].split("/")[0]


@pytest.mark.parametrize(
    "source", ["web_identity", "pod_identity", "instance_role", "assumed_role"]
)
def test_a_role_is_taken_and_renewed_before_it_expires_and_no_log_has_its_keys(
    request, fleet, backend, services, relay, source, caplog
):
    is_proven, services.lifetime = request.getfixturevalue(source), 30
    renewed = new_keys(backend)
    secrets = [*services.keys[1:], *renewed[1:], "of-the-pod", METADATA_TOKEN]
    caplog.set_level(logging.DEBUG)
    store = fleet.open(**backend.settings_via(relay.port))
    assert_round_trips(store)
    assert signer(store, relay) == services.keys[0]
    services.keys = renewed
    eventually(lambda: signer(store, relay) == services.keys[0], 20)
    assert_round_trips(store)
    assert is_proven([each for each in services.calls if each.name != "/latest/api/token"][-1])
    logging.getLogger("botocore.credentials").debug("of another user")
    assert "of another user" in caplog.text
    assert [each for each in secrets if each in caplog.text] == []


def test_a_source_that_gives_expired_keys_is_named(fleet, services, pod_identity, ucm_log):
    services.lifetime = -60
    fleet.open()
    eventually(lambda: "the session token has expired" in ucm_log.text, 20)


def test_a_failed_renewal_is_logged_without_the_sources_reply(
    fleet, services, web_identity, ucm_log
):
    services.lifetime = 200
    store = fleet.open()
    services.fault = lambda call: refusal(400, "Unheard", HIDDEN)
    eventually(lambda: "trouble fetching" in ucm_log.text, 20)
    assert HIDDEN not in ucm_log.text
    assert_round_trips(store)


def test_keys_stay_in_use_while_their_source_refuses_new_ones(
    fleet, services, web_identity, ucm_log
):
    services.lifetime = 30
    store = fleet.open()
    services.fault = lambda call: refusal(403, "AccessDenied")
    eventually(lambda: "trust policy" in ucm_log.text)
    assert_round_trips(store)
    assert_round_trips(fleet.open())


def test_a_process_takes_its_role_once_for_stores_and_the_log_of_erasures(
    fleet, services, web_identity
):
    assert_round_trips(fleet.open())
    assert_round_trips(fleet.open())
    settings = native_settings(fleet.config())
    with contextlib.closing(RemoteLog(settings, tiers_of(settings)[-1])) as log:
        log.add({bytes(16): 7})
        assert log.read() == {bytes(16): 7}
    assert len(services.calls) == 1


def test_the_command_takes_the_role_too(fleet, web_identity, tmp_path):
    Prompt(4).save(fleet.open())
    (tmp_path / "ucm.json").write_text(json.dumps({"ucm_connector_config": fleet.config()}))
    assert ucm("stat", "--json", "--config", tmp_path / "ucm.json").tiers["S3"]["records"] == 1


def test_a_command_may_give_the_keys_and_keeps_its_quotes(fleet, services, tmp_path):
    names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
    keys = dict(zip(names, services.keys, strict=True), Version=1)
    (tmp_path / "my #keys").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(f'[default]\ncredential_process = "cat" "{tmp_path}/my #keys"')
    assert_round_trips(fleet.open())


def test_a_source_that_fails_at_start_is_used_once_it_is_well(fleet, services, web_identity):
    services.fault = lambda call: refusal(503, "ServiceUnavailable")
    store, prompt = fleet.open(), Prompt(4)
    assert prompt.hits(store) == 0
    services.fault = lambda call: None
    eventually(store.is_healthy)
    prompt.save(store)
    assert prompt.served_by(store) == {"S3"}


def test_a_source_that_hangs_holds_up_neither_the_start_nor_a_request(
    fleet, services, web_identity, monkeypatch
):
    goes_on, services.lifetime = threading.Event(), 30
    services.fault = lambda call: goes_on.wait(60) and None
    monkeypatch.setattr(s3_credentials, "START_SECONDS", 0.1)
    store = fleet.open()
    assert not store.is_healthy()
    goes_on.set()
    eventually(store.is_healthy)
    goes_on.clear()
    answered = len(services.calls)
    eventually(lambda: len(services.calls) > answered)
    assert_round_trips(store)
    goes_on.set()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "AccessDenied", "AssumeRoleWithWebIdentity .*AccessDenied.* trust policy"),
        (400, "ExpiredTokenException", "the token that it was given has expired"),
    ],
)
def test_a_refused_role_stops_start_up(fleet, services, web_identity, status, code, message):
    services.fault = lambda call: refusal(status, code, HIDDEN)
    with pytest.raises(BadInputError, match=message) as failure:
        fleet.open()
    assert HIDDEN not in str(failure.value)


def test_what_a_failing_command_prints_reaches_no_log(fleet, tmp_path, ucm_log):
    command = f"sh -c 'echo {HIDDEN} >&2; false'"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}")
    fleet.open()
    eventually(lambda: "custom-process failed" in ucm_log.text)
    assert HIDDEN not in ucm_log.text


def test_an_emptied_file_does_not_turn_the_store_over_to_the_pods_role(
    fleet, backend, services, relay, pod_identity, tmp_path, ucm_log
):
    keys = KEYS.format(id=backend.key_id, secret=backend.secret)
    (tmp_path / "credentials").write_text(f"[default]\n{keys}")
    store = fleet.open(**backend.settings_via(relay.port))
    (tmp_path / "credentials").write_text("")
    eventually(lambda: "no credentials" in ucm_log.text, 20)
    assert (signer(store, relay), services.calls) == (backend.key_id, [])


def test_keys_in_variables_outrank_a_role(fleet, backend, services, web_identity, monkeypatch):
    set_all(monkeypatch, backend.environment())
    assert_round_trips(fleet.open())
    assert services.calls == []


def test_a_program_in_c_takes_no_role_and_follows_the_files(
    fleet, backend, services, relay, web_identity, tmp_path, monkeypatch
):
    monkeypatch.setattr("ucm._core.start_bridges", lambda settings, _: settings)
    with pytest.raises(BadInputError, match=r"set AWS_ACCESS_KEY_ID .* Only UCM's Python package"):
        fleet.open()
    keys = "[default]\n" + KEYS + "aws_session_token = {token}"
    (tmp_path / "credentials").write_text(keys.format(**Keys(*services.keys)._asdict()))
    store = fleet.open(**backend.settings_via(relay.port))
    assert_round_trips(store)
    renewed = Keys(*new_keys(backend))
    (tmp_path / "credentials").write_text(keys.format(**renewed._asdict()))
    eventually(lambda: signer(store, relay) == renewed.id)
    assert services.calls == []


def test_a_file_that_botocore_cannot_parse_is_named_and_not_quoted(fleet, tmp_path, ucm_log):
    (tmp_path / "config").write_text(f"[default]\n{HIDDEN}\n")
    with pytest.raises(BadInputError, match="only if botocore can parse"):
        fleet.open()
    assert f"cannot parse {tmp_path}/config" in ucm_log.text
    assert HIDDEN not in ucm_log.text


def test_a_purge_empties_the_disk_while_the_source_is_down(fleet, services, web_identity, tmp_path):
    settings = {"storage_backends": str(tmp_path / "disk")}
    store = fleet.open("Posix|", **settings)
    Prompt(4).save(store)
    store.close()
    config = {"ucm_connector_config": fleet.config("Posix|", **settings)}
    (tmp_path / "ucm.json").write_text(json.dumps(config))
    assert list(tmp_path.glob("disk/ucm-v1/???/*")) != []
    services.fault = lambda call: refusal(503, "ServiceUnavailable")
    purge = ucm("purge", "--all", "--yes", "--config", tmp_path / "ucm.json")
    assert (purge.code, "ServiceUnavailable" in purge.out + purge.err) == (3, True)
    assert list(tmp_path.glob("disk/ucm-v1/???/*")) == []


def test_the_harness_leaves_no_way_to_a_real_account():
    theirs = {"AWS_PROFILE": "production"}
    program = "import harness, json, os; print(json.dumps(dict(os.environ)))"
    left = json.loads(subprocess.check_output([sys.executable, "-c", program], env=theirs))
    assert left["AWS_EC2_METADATA_DISABLED"] == os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    assert "AWS_PROFILE" not in left
