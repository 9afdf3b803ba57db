"""MinIO on loopback, with boto3 as its own client."""

import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import boto3
import botocore.session
import numpy as np
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from numpy.typing import NDArray

from harness.backends.base import Client, Networked
from ucm._cli.local_server import free_port

SERVER = Path(__file__).parents[2] / ".venv/s3/bin/minio"
BUCKET = "kv-cache"
PREFIX = "fleet"
REGION = "eu-west-3"
DOMAIN = "s3.localhost"

_FOLDER = f"{PREFIX}/ucm-v1/"
_CLIENT_THREADS = (1, 4, 16)


class _Boto:
    def __init__(self, client: Any, threads: ThreadPoolExecutor) -> None:
        self._client = client
        self._threads = threads

    def read(self, names: Sequence[str], rows: NDArray[np.uint8]) -> None:
        def get(name: str, row: NDArray[np.uint8]) -> None:
            body = self._client.get_object(Bucket=BUCKET, Key=_FOLDER + name)["Body"]
            row[:] = np.frombuffer(body.read(), np.uint8)

        list(self._threads.map(get, names, rows))

    def write(self, names: Sequence[str], rows: NDArray[np.uint8]) -> None:
        def put(name: str, row: NDArray[np.uint8]) -> None:
            self._client.put_object(Bucket=BUCKET, Key=_FOLDER + name, Body=row.tobytes())

        list(self._threads.map(put, names, rows))


class S3(Networked):
    tier = "S3"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        if not SERVER.exists():
            raise RuntimeError("there is no S3 server to run: run make .venv/servers-installed")
        self.port = free_port()
        self.key_id, self.secret = secrets.token_hex(10).upper(), secrets.token_urlsafe(30)
        self.boto = self.client("s3")
        self.restart()

    def settings(self, host: int = 0) -> dict[str, Any]:
        return self.settings_via(self.port)

    def settings_via(self, port: int) -> dict[str, Any]:
        return {"s3_url": f"s3://{BUCKET}/{PREFIX}", "s3_endpoint": f"http://127.0.0.1:{port}"}

    def environment(self) -> dict[str, str]:
        return {
            "AWS_ACCESS_KEY_ID": self.key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": REGION,
        }

    def client(self, service: str) -> Any:
        """Like UCM, it neither signs nor checksums a body."""
        config = Config(
            proxies={},
            retries={"total_max_attempts": 3},
            max_pool_connections=max(_CLIENT_THREADS),
            defaults_mode="legacy",
            s3={"addressing_style": "path", "payload_signing_enabled": False},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        session = botocore.session.Session(
            {
                "profile": (None, None, None, None),
                "config_file": (None, None, os.devnull, None),
                "credentials_file": (None, None, os.devnull, None),
            }
        )
        return boto3.Session(self.key_id, self.secret, botocore_session=session).client(
            service,
            REGION,
            endpoint_url=f"http://127.0.0.1:{self.port}",
            config=config,
            verify=True,
        )

    @contextmanager
    def clients(self, rows: NDArray[np.uint8]) -> Iterator[dict[str, Client]]:
        with ExitStack() as stack:
            yield {
                f"boto3, {count} threads": _Boto(
                    self.boto, stack.enter_context(ThreadPoolExecutor(count))
                )
                for count in _CLIENT_THREADS
            }

    def keys(self, prefix: str = "") -> list[str]:
        pages = self.boto.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def names(self) -> list[str]:
        return [key.removeprefix(_FOLDER) for key in self.keys(_FOLDER) if key != _FOLDER + "probe"]

    def get(self, name: str) -> bytes:
        return bytes(self.boto.get_object(Bucket=BUCKET, Key=_FOLDER + name)["Body"].read())

    def put(self, name: str, data: bytes) -> None:
        self.boto.put_object(Bucket=BUCKET, Key=_FOLDER + name, Body=data)

    def delete(self, name: str) -> None:
        self.boto.delete_object(Bucket=BUCKET, Key=_FOLDER + name)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._server.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._server.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._server.kill()
        self._server.wait()

    def restart(self) -> None:
        home = self.root / "minio"
        home.mkdir(parents=True, exist_ok=True)
        environment = {
            "HOME": str(home),
            "MINIO_ROOT_USER": self.key_id,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_SITE_REGION": REGION,
            "MINIO_DOMAIN": DOMAIN,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_SCANNER_SPEED": "slowest",
            "MINIO_CI_CD": "on",  # or it sets gigabytes aside
        }
        command = [str(SERVER), "server", "--quiet", f"--address=127.0.0.1:{self.port}", "data"]
        with (home / "log").open("ab") as log:
            self._server = subprocess.Popen(
                command, env=environment, cwd=home, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 120
        while not self._has_bucket():
            if self._server.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"MinIO did not start:\n{(home / 'log').read_text()}")
            time.sleep(0.05)

    def _has_bucket(self) -> bool:
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            if not self.boto.list_buckets()["Buckets"]:
                self.boto.create_bucket(Bucket=BUCKET)
        except (OSError, BotoCoreError, ClientError):
            return False
        return True

    def close(self) -> None:
        self.kill()
