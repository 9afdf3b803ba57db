import os
from pathlib import Path

from harness.server import VLLM, Server, Service, free_port


class Router(Service):
    """`vllm-router`. It sends each request to the prefiller for one token, and then to the decoder
    with the `kv_transfer_params` of that answer. It serves once both of them do."""

    def __init__(self, prefiller: Server, decoder: Server, log: Path) -> None:
        command: list[str | Path] = [
            VLLM.with_name("vllm-router"),
            "--vllm-pd-disaggregation",
            *("--prefill", prefiller.url, "--decode", decoder.url),
            *("--policy", "round_robin", "--worker-startup-check-interval", "1"),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        ]
        super().__init__("vllm-router", command, log, {**os.environ, "NO_PROXY": "127.0.0.1"})
