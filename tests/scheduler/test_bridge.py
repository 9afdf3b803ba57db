"""The connector over a tier that Python serves."""

from tests.scheduler.script import prompt_of

PROMPT = prompt_of("bridge", 75)


def test_a_users_store_serves_a_restarted_engine_and_its_failure_is_recomputed(
    start, workspace, monkeypatch
):
    entry = {
        "ucm_connector_name": "FolderStore",
        "ucm_connector_module_path": "examples.folder_store",
        "ucm_connector_config": {
            "folder": str(workspace.root / "folder"),
            "cache_directory": str(workspace.pools),
            "cache_buffer_capacity_gb": "32MiB",
        },
    }

    def restart():
        return start(settings={"ucm_connectors": [entry]}, tensor_parallel_size=2)

    assert restart().run(PROMPT) == 0
    assert restart().run(PROMPT) == 72
    engine = restart()
    monkeypatch.delattr("examples.folder_store.FolderStore._memory")
    assert engine.run(PROMPT) == 0
    assert engine.counts["failed loads"]
