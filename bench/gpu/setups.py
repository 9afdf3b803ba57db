"""What a part is given: the device, the sizes that fit this machine, and its folders."""

from dataclasses import dataclass
from typing import Any

from bench.gpu.report import Report
from harness.workspace import Workspace

FULL_TOKENS = 16384
LEAST_TOKENS = 1024
HEAD_SIZE = 128
_PROMPTS_IN_CACHE = 3  # the timed prompt, and what other requests save between its hits


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    intermediate_size: int
    vocabulary: int
    dtype: str

    @property
    def token_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * HEAD_SIZE * (4 if self.dtype == "float32" else 2)

    def cache_bytes(self, tokens: int) -> int:
        return _PROMPTS_IN_CACHE * tokens * self.token_bytes

    def tokens_that_fit(self, room: int, most: int) -> int:
        """Cache takes at most nine tenths of its room."""
        return min(most, room * 9 // 10 // self.cache_bytes(LEAST_TOKENS) * LEAST_TOKENS)


LLAMA_8B = Shape(32, 32, 8, 14336, 128256, "bfloat16")
TINY = Shape(2, 2, 2, 256, 512, "float32")


@dataclass(frozen=True)
class Setup:
    device: str
    shape: Shape
    tokens: int  # of a timed prompt
    flags: dict[str, Any]  # for vllm.LLM
    report: Report
    workspace: Workspace

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def target(self, value: float) -> float | None:
        """Targets hold only at the full size."""
        return value if (self.shape, self.tokens) == (LLAMA_8B, FULL_TOKENS) else None
