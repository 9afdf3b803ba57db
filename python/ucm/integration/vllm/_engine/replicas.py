"""How many data-parallel engines a server has on this host.

vLLM tells each engine of a dense model that it is the only one, so the number is inherited instead.
"""

import os
from typing import Any

_VARIABLE = "_UCM_LOCAL_ENGINES"


def note_local_engines(engine_args: Any) -> None:
    local = getattr(engine_args, "data_parallel_size_local", None)
    os.environ[_VARIABLE] = str(local or getattr(engine_args, "data_parallel_size", 1))


def local_engines() -> int:
    return max(1, int(os.environ.get(_VARIABLE, "1")))
