"""vLLM's command line, whose engine and workers are forks that need not import it again.

Unlike `offline`'s engines it starts as a program, so LD_PRELOAD reaches it.
"""

import os

import tests.engine.preloaded  # noqa: F401  # isort: skip

from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # or it overrides the flags
    main()
