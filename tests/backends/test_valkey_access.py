"""Finding the server, and being let in: addresses, passwords, rights and TLS."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from harness.backends.valkey import Server, Valkey, make_certificate
from harness.cli import ucm
from tests.backends import conformance
from tests.backends.cli_conformance import assert_doctor_says_read_only
from tests.backends.support import Prompt
from ucm._cli.local_server import free_port
from ucm._errors import StoreError

BACKEND = Valkey

HIDDEN = "hunter2"
GUIDE = Path(__file__).parents[2] / "docs/guides/valkey.md"


def assert_round_trips(store):
    prompt = Prompt(4)
    prompt.save(store)
    assert (prompt.hits(store), prompt.served_by(store)) == (4, {"Valkey"})


def config_file(fleet, folder, **change):
    (folder / "ucm.json").write_text(json.dumps(fleet.config(**change)))
    return folder / "ucm.json"


@pytest.fixture
def user(backend, tmp_path):
    """Makes one with these rules, and gives its settings."""

    def make(*rules):
        backend.server.run("ACL", "SETUSER", "ucm", "reset", "on", f">{HIDDEN}", *rules)
        (tmp_path / "password").write_text(HIDDEN)
        return {"valkey_username": "ucm", "valkey_password_file": str(tmp_path / "password")}

    yield make
    backend.server.run("ACL", "DELUSER", "ucm")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"valkey_url": None}, "set valkey_url"),
        ({"valkey_url": "127.0.0.1:1"}, "give valkey://host"),
        ({"valkey_url": "valkey://127.0.0.1:65536"}, "give valkey://host"),
        ({"valkey_url": f"redis://me:{HIDDEN}"}, "give valkey://host"),
        ({"valkey_url": f"redis://:{HIDDEN}@127.0.0.1:1"}, "in valkey_username and valkey_pass"),
        ({"valkey_url": f"redis://127.0.0.1:1?password={HIDDEN}"}, "valkey_password_file"),
        ({"valkey_url": f"redis://:{HIDDEN * 500}@127.0.0.1:1"}, "too long"),
        ({"valkey_url": [f"redis://:{HIDDEN}@127.0.0.1:1"]}, "cannot be that list"),
        ({"storage_backends": f"redis://:{HIDDEN}@127.0.0.1:1"}, "give that in valkey_url"),
        ({"store_pipeline": "Posix"}, "give Valkey a place"),
        ({"valkey_prefix": "a*"}, "give up to 64 letters"),
        ({"valkey_prefix": "{a}"}, "give up to 64 letters"),
        ({"valkey_password": HIDDEN}, "valkey_password_file"),
        ({"valkey_password_file": HIDDEN}, "cannot read valkey_password_file"),
        ({"valkey_password_file": f"${HIDDEN}"}, "write the path out"),
        ({"valkey_password_file": "/dev/null"}, "has no password"),
        ({"valkey_password_file": None}, "NOAUTH.*set valkey_password_file"),
        ({"valkey_password_file": None, "valkey_username": "me"}, "set valkey_password_file"),
        ({"valkey_username": "nobody"}, "refuses the password"),
        ({"valkey_ca_file": "/dev/null"}, "start it with valkeys://"),
    ],
)
def test_a_mistake_stops_start_up_and_shows_no_password(fleet, backend, tmp_path, change, message):
    with pytest.raises(StoreError, match=message) as error:
        fleet.open(**change)
    shown, file = str(error.value), config_file(fleet, tmp_path, **change)
    for command in ("stat", "doctor"):
        outcome = ucm(command, "--config", file)
        assert outcome.code != 0
        shown += outcome.out + outcome.err
    assert HIDDEN not in shown
    assert backend.password not in shown


def test_a_database_that_the_server_lacks_stops_start_up(fleet, backend):
    with pytest.raises(StoreError, match="correct the database"):
        fleet.open(valkey_url=backend.settings()["valkey_url"] + "/99")


def test_no_password_reaches_the_log_even_if_the_server_quotes_it(fleet, backend, tmp_path):
    (tmp_path / "valkey.conf").write_text('rename-command AUTH ""\n')
    with closing(Server(tmp_path, "", include=tmp_path / "valkey.conf")) as server:
        with pytest.raises(Exception, match=HIDDEN):
            server.run("AUTH", HIDDEN)
        for port, outcome in ((server.port, "refuses the password"), (backend.port, "saved and")):
            file = config_file(fleet, tmp_path, **backend.settings_via(port))
            doctor = subprocess.run(
                [sys.executable, "-m", "ucm", "doctor", "--config", file],
                env=os.environ | {"UCM_LOG_LEVEL": "debug"},
                capture_output=True,
                text=True,
            )
            assert outcome in doctor.stdout
            assert backend.password not in doctor.stdout + doctor.stderr


def test_the_guides_rules_allow_all_that_ucm_does(fleet, backend, user, tmp_path):
    (rules,) = re.findall(r"^ACL SETUSER ucm on >PASSWORD (.*)", GUIDE.read_text(), re.M)
    login = user(*rules.split()) | {"valkey_url": backend.settings()["valkey_url"] + "/1"}
    backend.server.run("ACL", "LOG", "RESET")
    assert_round_trips(fleet.open(**login))
    file = config_file(fleet, tmp_path, **login)
    for command in (["verify"], ["purge", "--all", "--yes"]):
        outcome = ucm(*command, "--json", "--config", file)
        assert (outcome.code, outcome.tiers["Valkey"]["records"]) == (0, 1)
    assert backend.server.client.acl_log() == []


def test_a_user_that_may_only_read_gets_hits(fleet, backend, user):
    prompt, reader = Prompt(4), fleet.open("Cache|", **user("~*", "+@read"))
    prompt.save(fleet.open())
    assert prompt.served_by(reader) == {"Valkey"}
    Prompt(4).dump(reader).finish()
    assert reader.flush().wait(30)
    assert len(backend.names()) == 1


def test_doctor_names_a_user_that_may_only_read(run, user):
    assert_doctor_says_read_only(run("doctor", "--json", **user("~*", "+@read")), "Valkey")


def test_a_user_that_may_not_read_stops_start_up(fleet, user):
    with pytest.raises(StoreError, match=r"NOPERM.*allow this user"):
        fleet.open(**user("~other:*", "+@all"))


@pytest.mark.parametrize("saved", ["\ufeff{}", " {}", "{} \n"])
def test_what_an_editor_added_to_a_password_is_named(fleet, backend, tmp_path, saved):
    (tmp_path / "password").write_text(saved.format(backend.password))
    with pytest.raises(StoreError, match="byte-order mark or a space"):
        fleet.open(valkey_password_file=str(tmp_path / "password"))


def test_a_password_can_be_rotated(fleet, backend, user):
    login = user("~*", "+@all")
    store = fleet.open(**login)
    backend.server.run("ACL", "SETUSER", "ucm", "resetpass", ">with spaces é")
    backend.server.run("CLIENT", "KILL", "USER", "ucm")
    with pytest.raises(StoreError):
        Prompt(4).save(store)
    Path(login["valkey_password_file"]).write_text("with spaces é\r\n")
    conformance.assert_service_resumes(fleet, store)


def test_a_server_that_is_not_up_does_not_stop_start_up(fleet):
    store = fleet.open("Cache|", valkey_url=f"valkey://127.0.0.1:{free_port()}")
    prompt = Prompt(4)
    prompt.dump(store).finish()
    assert prompt.served_by(store) == {"Cache"}


def test_tls_sends_the_password_only_to_a_server_that_it_trusts(
    fleet, backend, tmp_path, monkeypatch
):
    own, other = (make_certificate(tmp_path / name) for name in ("own.pem", "other.pem"))
    with closing(Server(tmp_path, backend.password, own)) as server:
        good = {
            "valkey_url": f"rediss://localhost:{server.port}",
            "valkey_ca_file": own,
            "valkey_cert_file": own,
        }
        server.client.config_resetstat()
        for change, message in (
            ({"valkey_ca_file": None}, "not trusted"),
            ({"valkey_ca_file": other}, "not trusted"),
            ({"valkey_url": f"rediss://127.0.0.1:{server.port}"}, "for another host"),
            ({"valkey_ca_file": tmp_path / "missing"}, "cannot read valkey_ca_file"),
            ({"valkey_key_file": other}, "cannot use valkey_cert_file"),
        ):
            with pytest.raises(StoreError, match=message):
                fleet.open(**good | change)
        assert "cmdstat_auth" not in server.client.info("commandstats")
        assert_round_trips(fleet.open(**good))
        monkeypatch.setenv("SSL_CERT_FILE", str(own))
        assert_round_trips(fleet.open(**good | {"valkey_ca_file": None}))
