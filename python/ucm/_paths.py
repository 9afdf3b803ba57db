import os
from pathlib import Path

ANSWERS_FILE = "answers.sqlite3"


def cache_home() -> Path:
    """UCM's folder under `$XDG_CACHE_HOME`, which counts only if it is absolute."""
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "ucm")
