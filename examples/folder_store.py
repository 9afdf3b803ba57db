"""A V1 store of one's own: a file for each block. From the project's root, attach it with

ucm_connectors:
  - ucm_connector_name: FolderStore
    ucm_connector_module_path: examples.folder_store
    ucm_connector_config:
      folder: /mnt/kv
"""

import ctypes
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ucm.store.ucmstore_v1 import Task, UcmKVStoreBaseV1


class FolderStore(UcmKVStoreBaseV1):
    """Its transfers are over when they return. UCM gives it host memory, and one shard a block."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.folder = Path(config["folder"])
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def lookup(self, block_ids: Sequence[bytes]) -> list[bool]:
        return [(self.folder / block.hex()).exists() for block in block_ids]

    def lookup_on_prefix(self, block_ids: Sequence[bytes]) -> int:
        return [*self.lookup(block_ids), False].index(False) - 1

    def load_data(self, block_ids: Sequence[bytes], shard_index: Any, dst_addr: Any) -> Task:
        for block, (address,) in zip(block_ids, dst_addr, strict=True):
            with (self.folder / block.hex()).open("rb") as file:
                file.readinto(self._memory(address))
        return Task()

    def dump_data(
        self,
        block_ids: Sequence[bytes],
        shard_index: Any,
        src_addr: Any,
        prerequisite_handle: int = 0,
    ) -> Task:
        for block, (address,) in zip(block_ids, src_addr, strict=True):
            draft = self.folder / f"{uuid.uuid4()}.tmp"
            draft.write_bytes(self._memory(address))
            draft.replace(self.folder / block.hex())
        return Task()

    def load(self, block_ids: Sequence[bytes], shard_index: Any, dst_tensor: Any) -> Task:
        return self.load_data(block_ids, shard_index, [[row[0].data_ptr()] for row in dst_tensor])

    def dump(self, block_ids: Sequence[bytes], shard_index: Any, src_tensor: Any) -> Task:
        return self.dump_data(block_ids, shard_index, [[row[0].data_ptr()] for row in src_tensor])

    def remove(self, block_ids: Sequence[bytes]) -> None:
        """Optional. Without it a damaged record is hidden until a dump overwrites it."""
        for block in block_ids:
            (self.folder / block.hex()).unlink(missing_ok=True)

    def wait(self, task: Task) -> None:
        """There is nothing to wait for."""

    def check(self, task: Task) -> bool:
        return True

    def prefetch(self, block_ids: Sequence[bytes]) -> None:
        """It takes no hints."""

    def cc_store(self) -> int:
        return 0

    def _memory(self, address: int) -> memoryview:
        return memoryview((ctypes.c_char * self.config["block_size"]).from_address(int(address)))
