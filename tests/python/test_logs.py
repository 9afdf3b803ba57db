"""Each case is a process, because the logger reads its variables once."""

import json
import os
import re
import subprocess
import sys
from datetime import datetime

import pytest

from ucm.logger import _without_secrets

START = "from ucm.logger import init_logger; log = init_logger('mine')\n"


def stderr_of(program, **variables):
    environment = {name: value for name, value in os.environ.items() if "LOG" not in name}
    command = [sys.executable, "-c", START + program]
    result = subprocess.run(command, env=environment | variables, capture_output=True, check=True)
    return result.stderr.decode().splitlines()


def both_languages(workspace):
    config = workspace.store_config(store_pipeline="Cache", cache_buffer_capacity_gb="1MiB")
    return f"""
from ucm._core import Store
log.debug("fine"); log.info("from Python"); log.warning("coarse")
Store({config!r}.items()).close()
"""


@pytest.mark.parametrize(
    ("variables", "levels"),
    [
        ({}, "IWI"),
        ({"UC_LOGGER_LEVEL": "Warning"}, "W"),
        ({"UNIFIED_CACHE_LOG_LEVEL": "DEBUG"}, "DIWI"),
        ({"UC_LOGGER_LEVEL": "error", "UNIFIED_CACHE_LOG_LEVEL": "debug"}, ""),
        ({"UCM_LOG_LEVEL": "warning", "UC_LOGGER_LEVEL": "debug"}, "W"),
        ({"UCM_LOG_LEVEL": "", "UC_LOGGER_LEVEL": "error"}, ""),
    ],
)
def test_c_and_python_share_a_form_and_a_level(workspace, variables, levels):
    lines = stderr_of(both_languages(workspace), **variables)
    assert (
        "".join(re.fullmatch(r"\[[-\d :.]+\]\[UC\]\[(.)\] .+", each)[1] for each in lines) == levels
    )


def test_json_has_an_object_a_line_whatever_the_text(workspace):
    odd = 'a "b" \\ \n\t\x01 汉 😀'
    program = f"""
log.error({odd!r}); log.info("汉" * 9000)
from ucm import _native; _native.log(1, b"\\xff\\xed\\xa0\\x80 \\xe6")
"""
    lines = stderr_of(program + both_languages(workspace), UCM_LOG_FORMAT="json")
    first, long, broken, *_, native = map(json.loads, lines)
    assert (first["level"], first["message"]) == ("error", odd)
    assert datetime.fromisoformat(first["time"]).tzinfo
    assert set(long["message"]) == {"汉"}
    assert broken["message"] == "\ufffd" * 4 + " \ufffd"
    assert (native["message"].split()[0], native["pid"]) == ("Cache:", first["pid"])


def test_files_rotate_within_their_limits(tmp_path):
    variables = {"UCM_LOG_PATH": str(tmp_path), "UCM_LOG_MAX_SIZE": "1", "UCM_LOG_MAX_FILES": "3"}
    lines = stderr_of("for n in range(500): log.info('%d %s', n, 'x' * 10000)", **variables)
    (folder,) = tmp_path.iterdir()
    files = [folder / name for name in ("ucm.2.log", "ucm.1.log", "ucm.log")]
    assert set(folder.iterdir()) == set(files)
    assert max(file.stat().st_size for file in files) <= 1 << 20
    kept = "".join(file.read_text() for file in files).splitlines()
    assert len(kept) > 200
    assert kept == lines[-len(kept) :]


def test_a_log_file_that_cannot_be_written_costs_one_warning():
    lines = stderr_of("log.info('a'); log.info('b')", UCM_LOG_PATH="/dev/null/logs")
    assert ["UCM_LOG_PATH" in line for line in lines] == [False, True, False]


def test_a_log_file_that_cannot_be_opened_leaves_the_older_ones(tmp_path):
    program = """
import os, pathlib, resource
folder = pathlib.Path(os.environ["UCM_LOG_PATH"], str(os.getpid()))
folder.mkdir()
(folder / "ucm.log").write_text("last run")
(folder / "ucm.1.log").write_text("the run before")
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
for n in range(12): log.info("with no descriptor")
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
log.info("with one again")
"""
    lines = stderr_of(program, UCM_LOG_PATH=str(tmp_path))
    assert {file.name: file.read_text() for file in tmp_path.glob("*/*")} == {
        "ucm.log": f"{lines[-1]}\n",
        "ucm.1.log": "last run",
        "ucm.2.log": "the run before",
    }


def test_upstreams_limits():
    lines = stderr_of("for n in 1, 1, 2: log.info_once('a%d', n); log.warning_limit('b%d', n)")
    assert [line.split()[-1] for line in lines] == ["a1", "b1", "a2"]


def test_a_config_is_logged_without_its_secrets():
    secret = dict.fromkeys(["password", "api_key", "AccessKey", "auth_token", "token"], "hunter2")
    plain = {"chunk_tokens": 128, "chunk_end_token_id": 7, "min_tokens": 1, "path": "/a@b"}
    secret |= {"pwd": "hunter2", "dsn": "password=hunter2 x", "at": "s://h?token=hunter2"}
    secret |= {"slashed": "s://me:hunter2/hunter2@host"}
    config = {"stores": [{**secret, "url": "redis://me:hunter2@host/0"}], **plain}
    shown = _without_secrets(config)
    assert "hunter2" not in str(shown)
    assert shown["stores"][0]["url"].endswith("@host/0")
    assert plain.items() <= shown.items()
