"""The main job, from copies of UCM that pip installed outside the checkout."""

import sys
import sysconfig

from harness.server import quick_flags, ucm_flags
from tests.engine.support import (
    assert_same,
    complete,
    prompt_of,
    serving,
    settings_of,
    wait_for_records,
)
from tests.packages import git_url, made_wheel, new_environment, output_of

PROMPT = prompt_of("installs", 400)


def install(package, place):
    """Into an environment that also sees our vLLM, but not the hook of our editable UCM."""
    python, site = new_environment(place)
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    (site / "vllm.pth").write_text(sysconfig.get_path("purelib"))
    return python, site


def test_the_wheel_and_a_git_url_each_answer_from_one_store(model, cold, workspace, tmp_path):
    flags = [*quick_flags(), "--block-size", "128", "--no-enable-prefix-caching"]
    flags += ucm_flags(settings_of(workspace, cache_buffer_capacity_gb="64MiB"))

    python, site = install(made_wheel(), tmp_path / "wheel")
    with serving(model, flags, workspace, forks=True, python=python) as server:
        assert server.libraries() == {site / "ucm/libucmkv.so"}
        complete(server, PROMPT)
        wait_for_records(workspace, 3)
        assert_same(complete(server, PROMPT), cold(PROMPT))
        assert server.last_load() == {"Cache": 3}

    python, site = install(git_url(tmp_path / "repository"), tmp_path / "git")
    with serving(model, flags, workspace, forks=True, python=python) as server:
        assert server.libraries() == {site / "ucm/libucmkv.so"}
        assert_same(complete(server, PROMPT), cold(PROMPT))
        assert server.last_load() == {"Posix": 3}
