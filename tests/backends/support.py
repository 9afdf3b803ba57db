import contextlib
import itertools
import json
import subprocess
import sys
import time

import numpy as np

from ucm._core import Blocks, Layout, Memory, Store, leading_successes
from ucm._settings.store import native_settings

SHARDS = [[40_000, 20_001], [70_016], [1]]
RECORD_BLOCKS = 4


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Prompt:
    """A chain of random blocks, and memory to load them into. Segments of whole rows compress."""

    def __init__(self, count, shards=SHARDS, record_blocks=RECORD_BLOCKS, compresses=True):
        random = np.random.default_rng()
        self.layout = Layout(shards, record_blocks=record_blocks)
        self.blocks = Blocks(random.bytes(16 * count))
        self.records = -(-count // record_blocks)
        sizes = list(itertools.chain.from_iterable(shards))
        self._starts = np.cumsum([0, *sizes[:-1]], dtype=np.uint64)
        self.source = random.integers(1, 256, (count, sum(sizes)), np.uint8)
        for start, size in zip(self._starts.tolist(), sizes, strict=True):
            if compresses and size % 128 == 0:
                self.source[:, start + 1 : start + size : 2] &= 0x81
                self.source[:, start + 1 : start + size : 2] |= 0x3E
        self.target = np.zeros_like(self.source)

    def addresses(self, pages):
        rows = np.arange(len(pages), dtype=np.uint64)[:, None] * np.uint64(pages.shape[1])
        return np.uint64(pages.ctypes.data) + rows + self._starts

    def dump(self, store):
        return store.dump(self.layout, self.blocks, Memory(self.addresses(self.source)))

    def save(self, store):
        self.dump(store).finish()
        store.flush().finish()

    def start_load(self, store):
        self.target[:] = 0
        return store.load(self.layout, self.blocks, Memory(self.addresses(self.target)))

    def checked(self, load):
        """Its results. No block has a wrong byte, and those that loaded lack none."""
        results = load.results()
        assert ((self.target == self.source) | (self.target == 0)).all()
        assert (self.target[results >= 0] == self.source[results >= 0]).all()
        return results

    def load(self, store):
        return self.checked(self.start_load(store))

    def served_by(self, store):
        results = self.load(store)
        assert (results >= 0).all(), results
        return {store.tiers[tier] for tier in results}

    def hits(self, store):
        return leading_successes(store.lookup_prefix(self.layout, self.blocks).results())


class Fleet:
    """Stores that share the back end and nothing else."""

    def __init__(self, backend, workspace):
        self._backend = backend
        self._workspace = workspace
        self._stores = []

    def config(self, above="", host=0, **more):
        name = f"host{host}-{len(self._stores)}"
        return {
            "store_pipeline": f"{above}{self._backend.tier}",
            **({"storage_backends": str(self._workspace.root / name)} if "Posix" in above else {}),
            "cache_directory": str(self._workspace.pools),
            "cache_buffer_capacity_gb": "32MiB",
            "unique_id": name,
            **self._backend.settings(host),
            **more,
        }

    def open(self, above="", host=0, **more):
        """`above` is the tiers over the back end, as in "Cache|"."""
        self._stores.append(Store(native_settings(self.config(above, host, **more))))
        return self._stores[-1]

    def close(self):
        for store in self._stores:
            store.close()


_STORE_PROGRAM = """
import json, sys
import harness.backends.python_store
from tests.backends.support import Prompt, Store, native_settings
store = Store(native_settings(json.loads(sys.argv[1])))
Prompt(4).save(store)
print("saved", flush=True)
input()
assert Prompt(4).hits(store) == 0
sys.exit(7)
"""


@contextlib.contextmanager
def run_store_program(config, prelude=""):
    """A process that has saved a prompt. What this gives has it look one up and exit with 7,
    its store still open, and returns its status."""
    command = [sys.executable, "-c", prelude + _STORE_PROGRAM, json.dumps(config)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def go_on():
            process.communicate(b"\n", 25)
            return process.returncode

        try:
            assert b"saved\n" in process.stdout
            yield go_on
        finally:
            process.kill()
