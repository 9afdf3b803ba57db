"""A part's process: `python -m bench.gpu.part MODULE:FUNCTION FILE`, with a Setup in the file."""

import pickle
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    function, setup = sys.argv[1:]
    pkgutil.resolve_name(function)(pickle.loads(Path(setup).read_bytes()))
