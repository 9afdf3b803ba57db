from typing import Any

from harness.backends.base import Files


class Posix(Files):
    tier = "Posix"

    def settings(self, host: int = 0) -> dict[str, Any]:
        return {"storage_backends": str(self.root)}
