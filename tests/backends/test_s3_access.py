"""Finding the bucket, and being let in: addresses, credentials, rights and TLS."""

import contextlib
import errno
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.backends.base import require_loopback_only
from harness.backends.s3 import BUCKET, DOMAIN, REGION, S3
from tests.backends.cli_conformance import assert_doctor_says_read_only
from tests.backends.s3_relay import Answer, Relay, error
from tests.backends.support import Prompt, eventually
from ucm._errors import StoreError

BACKEND = S3

KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
HIDDEN = "hunter2"


@pytest.fixture
def relay(backend):
    with contextlib.closing(Relay(backend.port)) as made:
        yield made


@pytest.fixture
def aws(backend, tmp_path, monkeypatch):
    """~/.aws, with no variable that leads elsewhere."""
    for name in (*backend.environment(), "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


def temporary_keys(backend, *actions):
    allowed = {"Effect": "Allow", "Action": actions, "Resource": ["arn:aws:s3:::*"]}
    keys = backend.client("sts").assume_role(
        RoleArn="arn:aws:iam::000000000000:role/any",
        RoleSessionName="test",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]}),
    )["Credentials"]
    values = keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"]
    return dict(zip(KEY_VARIABLES, values, strict=True))


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def assert_round_trips(store):
    prompt = Prompt(4)
    prompt.save(store)
    assert (prompt.hits(store), prompt.served_by(store)) == (4, {"S3"})


@pytest.mark.parametrize(
    ("addressing", "host", "start"),
    [
        ("auto", DOMAIN, f"/{BUCKET}/fleet/"),
        ("path", DOMAIN, f"/{BUCKET}/fleet/"),
        ("virtual", f"{BUCKET}.{DOMAIN}", "/fleet/"),
    ],
)
def test_the_bucket_goes_in_the_path_or_the_host(fleet, backend, relay, addressing, host, start):
    assert_round_trips(
        fleet.open(s3_endpoint=f"http://{DOMAIN}:{relay.port}/", s3_addressing=addressing)
    )
    assert len(backend.names()) == 1
    assert {request.headers["Host"] for request in relay.requests} == {f"{host}:{relay.port}"}
    assert all(request.path.startswith(start) for request in relay.requests)


@pytest.mark.parametrize("prefix", ["", "a b/ü 缓存", "%41+x?y=1&z#@:~*'", "a..b/...c"])
def test_a_prefix_is_taken_as_text(fleet, backend, prefix):
    assert_round_trips(fleet.open(s3_url=f"s3://{BUCKET}/{prefix}/"))
    assert len(backend.keys(f"{prefix}/ucm-v1/".lstrip("/"))) == 2  # with the probe


def test_dots_in_a_prefix_lead_nowhere_else(fleet, backend, relay):
    with pytest.raises(StoreError, match=r"answers 400 .* check s3_url"):
        fleet.open(**backend.settings_via(relay.port) | {"s3_url": f"s3://{BUCKET}/a/../b"})
    assert [request.path for request in relay.requests] == [f"/{BUCKET}/a/../b/ucm-v1/absent"]


def test_stores_share_cache_only_if_they_have_the_same_prefix(fleet):
    prompt = Prompt(4)
    prompt.save(fleet.open("Cache|", unique_id="one"))
    same, other = (f"s3://{BUCKET}/{prefix}" for prefix in ("fleet/", "other"))
    assert prompt.served_by(fleet.open("Cache|", unique_id="one", s3_url=same)) == {"Cache"}
    assert prompt.hits(fleet.open("Cache|", unique_id="one", s3_url=other)) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s3_url": None}, "set s3_url to s3://bucket/prefix"),
        ({"s3_url": "s3://"}, "s3_url must be s3://bucket"),
        ({"s3_url": f"s3://me:{HIDDEN}/x@{BUCKET}"}, "s3_url must be .* never in a URL"),
        ({"s3_url": f"s3://{BUCKET}/{'x' * 961}"}, "prefix in s3_url is too long"),
        ({"s3_url": "s3://no-such"}, "NoSuchBucket for the bucket no-such: create it"),
        ({"s3_endpoint": f"http://me:{HIDDEN}@127.0.0.1:1"}, "s3_endpoint, .* never in a URL"),
        ({"s3_endpoint": "127.0.0.1:1"}, "s3_endpoint, .* must be https://host"),
        ({"s3_endpoint": "http://127.0.0.1:65536"}, "s3_endpoint, .* must be https://host"),
        ({"s3_addressing": "virtual"}, "make no host name: use path"),
        ({"s3_region": "us east"}, "must be a name such as us-east-1"),
        ({"s3_region": "us-west-2"}, f"not in us-west-2: set s3_region to {REGION}"),
        ({"AWS_SECRET_ACCESS_KEY": HIDDEN}, "SignatureDoesNotMatch .* check AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": HIDDEN}, "InvalidAccessKeyId .* check AWS_ACCESS_KEY_ID"),
        ({"AWS_SESSION_TOKEN": HIDDEN}, "Token.* check AWS_ACCESS_KEY_ID"),
        ({"AWS_SESSION_TOKEN": f"{HIDDEN}\r\nx: y"}, "AWS_SESSION_TOKEN has a space"),
        ({"AWS_SECRET_ACCESS_KEY": HIDDEN * 40}, "AWS_SECRET_ACCESS_KEY is too long"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "only one of .* set both"),
        (dict.fromkeys(KEY_VARIABLES, ""), r"no credentials: .*\[default\].* instance metadata"),
    ],
)
def test_a_mistake_stops_start_up_with_its_fix_and_no_secret(fleet, monkeypatch, change, message):
    variables = {name: value for name, value in change.items() if name.isupper()}
    set_all(monkeypatch, variables)
    with pytest.raises(StoreError, match=message) as failure:
        fleet.open(**{key: change[key] for key in change.keys() - variables})
    assert HIDDEN not in str(failure.value)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (error(301, "PermanentRedirect", **{"x-amz-bucket-region": "sa-east-1"}), "to sa-east-1"),
        (Answer(307, headers={"Location": "/elsewhere"}), "follows no redirect"),
        (Answer(200, b"<html>a console</html>"), "answers 200 .* check s3_url, s3_endpoint"),
    ],
)
def test_a_redirect_or_a_web_page_stops_start_up(fleet, backend, relay, answer, message):
    relay.answer = lambda request: answer
    with pytest.raises(StoreError, match=message):
        fleet.open(**backend.settings_via(relay.port))
    assert len(relay.requests) == 1


def test_a_server_that_fails_at_start_is_used_once_it_is_well(fleet, backend, relay):
    relay.answer, prompt = lambda request: error(503, "ServiceUnavailable"), Prompt(4)
    prompt.save(fleet.open())
    store = fleet.open(**backend.settings_via(relay.port))
    assert prompt.hits(store) == 0
    relay.answer = lambda request: None
    eventually(lambda: prompt.hits(store) == 4)


def test_variables_give_the_endpoint_and_region_and_may_end_in_a_newline(
    fleet, backend, relay, monkeypatch
):
    variables = {
        "AWS_SECRET_ACCESS_KEY": f"{backend.secret}\n",
        "AWS_REGION": "",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{backend.port}",
    }
    set_all(monkeypatch, variables)
    assert_round_trips(fleet.open(s3_endpoint=None))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{relay.port}")
    assert_round_trips(fleet.open())
    assert relay.requests == []
    assert_round_trips(fleet.open(s3_endpoint=None))
    assert relay.requests != []


def test_loopback_is_never_reached_through_a_proxy(fleet, relay, monkeypatch):
    set_all(monkeypatch, {"http_proxy": f"http://127.0.0.1:{relay.port}"})
    set_all(monkeypatch, {"no_proxy": "", "NO_PROXY": ""})
    assert_round_trips(fleet.open())
    assert relay.connections == []


KEYS = "aws_access_key_id = {id}\naws_secret_access_key = {secret}\n"
WRONG_KEYS = KEYS.format(id="WRONG", secret="wrong")
FILES = {
    "plain": ("", f"[default]\n{KEYS}", "[default]\nregion={region}"),
    "from Windows": ("", f"\ufeff[default]\n{KEYS}region={{region}}\n".replace("\n", "\r\n"), ""),
    "untidy": (
        "",
        "# keys\n[ default ] ; mine\n  AWS_ACCESS_KEY_ID:{id}  # new\n"
        '\taws_secret_access_key="{secret}"\n;aws_access_key_id=OLD\nnonsense\n',
        "[default]\ns3 =\n  region = nested\n  x = y\nregion = {region}\nsts =\n  region = nested",
    ),
    "one profile of many": (
        "kv",
        f"[default]\n{WRONG_KEYS}[kv]\n{KEYS}[kv2]\n{WRONG_KEYS}",
        f"[profile kv]\n{WRONG_KEYS}aws_session_token=x\nregion={{region}}\n[default]\nregion=no",
    ),
    "appended to": (
        "kv",
        f"stray = 1\n[kv]\n{WRONG_KEYS}[profile kv]\n{KEYS}[kv]\nx = 1\nx = 2\n",
        "[kv]\nregion = '{region}' ; Paris\n",
    ),
    "all in the config": ("my kv", "", f'[profile "my kv"]\n{KEYS}region = {{region}}\n'),
}


@pytest.mark.parametrize("form", FILES)
def test_credentials_are_read_from_files_as_people_save_them(
    fleet, backend, aws, monkeypatch, form
):
    profile, *texts = FILES[form]
    monkeypatch.setenv("AWS_PROFILE", profile)
    for name, text in zip(("credentials", "config"), texts, strict=True):
        filled = text.format(id=backend.key_id, secret=backend.secret, region=REGION)
        (aws / name).write_bytes(filled.encode())
    assert_round_trips(fleet.open())


def test_variables_outrank_files_and_take_no_token_from_them(fleet, backend, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[default]\n{WRONG_KEYS}aws_session_token=x\nregion=no\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert_round_trips(fleet.open())


@pytest.mark.parametrize("keys", ["", KEYS], ids=["keys in variables", "keys in the profile"])
def test_a_profile_gives_the_server_and_its_authority(
    fleet, backend, relay, tmp_path, monkeypatch, keys
):
    if keys:
        set_all(monkeypatch, dict.fromkeys(KEY_VARIABLES, ""))
    endpoint, bundle = f"https://{DOMAIN}:{relay.port}", relay.use_tls(tmp_path, DOMAIN)
    text = f"[default]\nendpoint_url = {endpoint}\nca_bundle = {bundle}\nregion = {REGION}\n"
    (tmp_path / "config").write_text(text + keys.format(id=backend.key_id, secret=backend.secret))
    set_all(monkeypatch, {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_REGION": ""})
    require_loopback_only()  # without the profile, the server would be Amazon's
    assert_round_trips(fleet.open(s3_endpoint=None))
    assert relay.requests != []


def test_a_file_that_is_not_utf_8_is_named(fleet, aws):
    (aws / "credentials").write_text(f"[default]\n{WRONG_KEYS}", "utf-16")
    with pytest.raises(StoreError, match=r"cannot read .*/\.aws/credentials .* not UTF-8"):
        fleet.open()


def test_rotated_keys_are_taken_up_and_a_half_written_file_is_not(fleet, backend, relay, aws):
    (aws / "credentials").write_text(
        "[default]\n" + KEYS.format(id=backend.key_id, secret=backend.secret)
    )
    store, prompt = fleet.open(**backend.settings_via(relay.port), s3_region=REGION), Prompt(4)
    prompt.save(store)
    keys = temporary_keys(backend, "s3:*")
    lines = ["[default]\n", *(f"{name.lower()} = {value}\n" for name, value in keys.items())]
    (aws / "credentials").write_text("".join(lines[:2]))
    time.sleep(1.1)
    assert prompt.hits(store) == 4
    (aws / "credentials").write_text("".join(lines))

    def uses_new_keys():
        assert prompt.hits(store) == 4
        return keys["AWS_ACCESS_KEY_ID"] in relay.requests[-1].headers["Authorization"]

    eventually(uses_new_keys)


def test_read_only_keys_serve_hits_and_upload_nothing(fleet, backend, relay, monkeypatch):
    prompt, settings = Prompt(4), backend.settings_via(relay.port) | {"unique_id": "one"}
    prompt.save(fleet.open("Cache|", **settings))
    set_all(monkeypatch, temporary_keys(backend, "s3:GetObject", "s3:ListBucket"))
    reader = fleet.open("Cache|", **settings)
    relay.requests.clear()
    assert prompt.served_by(reader) == {"S3"}  # and not the writer's Cache
    with pytest.raises(StoreError):
        Prompt(4).save(reader)
    assert relay.seen("PUT") == []


def test_doctor_names_read_only_keys(backend, run, monkeypatch):
    set_all(monkeypatch, temporary_keys(backend, "s3:GetObject", "s3:ListBucket"))
    assert_doctor_says_read_only(run("doctor", "--json"), "S3")


def test_keys_that_cannot_read_stop_start_up(fleet, backend, monkeypatch):
    set_all(monkeypatch, temporary_keys(backend, "s3:PutObject"))
    with pytest.raises(StoreError, match=r"403 AccessDenied .* allow s3:GetObject"):
        fleet.open()


def test_a_full_bucket_serves_hits_and_stores_again_when_it_can(fleet, backend, relay):
    full, prompt = error(400, "XMinioAdminBucketQuotaExceeded"), Prompt(4)
    prompt.save(fleet.open())
    relay.answer = lambda request: full if request.method == "PUT" else None
    store = fleet.open(**backend.settings_via(relay.port))
    assert prompt.served_by(store) == {"S3"}
    relay.answer = lambda request: None
    assert_round_trips(store)


def test_a_denial_is_a_miss_only_where_absent_objects_are_denied(fleet, backend, relay):
    """As Amazon does to keys that may not list the bucket, and MinIO does not."""

    def deny_absent(request):
        answer = request.forward()
        return error(403, "AccessDenied") if answer.status == 404 else answer

    may_list = fleet.open(**backend.settings_via(relay.port))
    relay.answer = deny_absent
    may_not = fleet.open(**backend.settings_via(relay.port))
    assert (Prompt(4).load(may_list) == -errno.EACCES).all()
    assert (Prompt(4).load(may_not) == -errno.ENOENT).all()
    assert_round_trips(may_not)


def test_a_reader_that_is_denied_absent_objects_starts_after_the_probe_has_expired(
    fleet, backend, relay
):
    def only_read(request):
        answer = request.method != "PUT" and request.forward()
        return answer if answer and answer.status != 404 else error(403, "AccessDenied")

    prompt, relay.answer = Prompt(4), only_read
    prompt.save(fleet.open())
    backend.delete("probe")
    reader = fleet.open(**backend.settings_via(relay.port))
    assert (prompt.served_by(reader), Prompt(4).hits(reader)) == ({"S3"}, 0)


def test_a_writer_that_is_denied_every_read_stops_start_up(fleet, backend, relay):
    relay.answer = lambda request: request.method != "PUT" and error(403, "AccessDenied")
    with pytest.raises(StoreError, match=r"403 AccessDenied .* allow s3:GetObject"):
        fleet.open(**backend.settings_via(relay.port))


@pytest.mark.parametrize(("status", "code"), [(400, "ExpiredToken"), (403, "SecurityTokenExpired")])
def test_an_expired_token_is_named_though_a_lookups_answer_has_no_body(
    fleet, backend, relay, tmp_path, status, code
):
    config, log = fleet.config(**backend.settings_via(relay.port)), tmp_path / "log"
    with host_program(config, log) as ask:
        assert ask() == [4, 4]
        relay.answer = lambda request: "Range" not in request.headers and error(status, code)
        assert ask()[0] == 0
    assert f"{code} for the bucket {BUCKET}: the session token has expired" in log.read_text()
    with pytest.raises(StoreError, match="the session token has expired"):
        fleet.open(**backend.settings_via(relay.port))


def over_tls(relay):
    return {"s3_endpoint": f"https://{DOMAIN}:{relay.port}"}


def test_tls_trusts_the_authority_in_aws_ca_bundle(fleet, relay, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(relay.use_tls(tmp_path, f"*.{DOMAIN}")))
    assert_round_trips(fleet.open(**over_tls(relay), s3_addressing="virtual"))
    assert len(relay.connections) == 1


def test_tls_trusts_the_systems_authorities(fleet, relay, tmp_path):
    require_loopback_only()  # so the mount is this run's own
    certificate = relay.use_tls(tmp_path, DOMAIN)
    digest = subprocess.check_output(["openssl", "x509", "-noout", "-hash", "-in", certificate])
    certificate.rename(tmp_path / f"{digest.decode().strip()}.0")
    subprocess.run(["mount", "--bind", tmp_path, "/etc/ssl/certs"], check=True)
    try:
        assert_round_trips(fleet.open(**over_tls(relay)))
    finally:
        subprocess.run(["umount", "/etc/ssl/certs"], check=True)


@pytest.mark.parametrize(
    ("name", "bundle", "cause"),
    [
        (DOMAIN, "", "self.signed"),
        ("other.localhost", "certificate.pem", "no alternative certificate subject name"),
        (DOMAIN, "missing.pem", "missing.pem"),
    ],
)
def test_a_certificate_that_does_not_verify_stops_start_up(
    fleet, relay, tmp_path, monkeypatch, name, bundle, cause
):
    relay.use_tls(tmp_path, name)
    monkeypatch.setenv("AWS_CA_BUNDLE", bundle and str(tmp_path / bundle))
    with pytest.raises(StoreError, match=f"certificate of {DOMAIN}.*{cause}.* set AWS_CA_BUNDLE"):
        fleet.open(**over_tls(relay))
    assert relay.requests == []


HOST_PROGRAM = """
import json, signal, sys
from tests.backends.support import Prompt, Store, native_settings
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
store, prompt = Store(native_settings(json.loads(sys.argv[1]))), Prompt(4)
prompt.save(store)
for line in sys.stdin:
    print(prompt.hits(store), (prompt.load(store) >= 0).sum(), flush=True)
store.close()
"""


@contextlib.contextmanager
def host_program(config, log):
    """Gives a function that has it look up and load its four blocks."""
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-c", HOST_PROGRAM, json.dumps(config)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"UC_LOGGER_LEVEL": "debug"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as program,
    ):

        def ask():
            print(file=program.stdin, flush=True)
            return [int(count) for count in program.stdout.readline().split()]

        yield ask
    assert program.returncode == 0, log.read_text()


def test_no_secret_reaches_the_log_even_if_the_server_quotes_it(
    fleet, backend, relay, tmp_path, monkeypatch
):
    keys, log = temporary_keys(backend, "s3:*"), tmp_path / "log"
    set_all(monkeypatch, keys)

    def quote(request):
        if request.method == "GET":
            token = request.headers["x-amz-security-token"]
            return error(400, "ExpiredToken", f"{token} {request.headers}")
        return None

    with host_program(fleet.config(**backend.settings_via(relay.port)), log) as ask:
        assert ask() == [4, 4]
        relay.answer = quote
        assert ask() == [4, 0]
    assert "answers 400 ExpiredToken" in log.read_text()
    assert [name for name, value in keys.items() if value[:16] in log.read_text()] == []


def test_a_server_that_hangs_up_raises_no_sigpipe(fleet, relay, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(relay.use_tls(tmp_path, DOMAIN)))
    with host_program(fleet.config(**over_tls(relay)), tmp_path / "log") as ask:
        for _ in range(2):
            assert ask() == [4, 4]
            relay.reset_connections()
