"""The key that tells a server's operator from its clients."""

import os
import re
from pathlib import Path

from ucm._errors import BadInputError

OPERATOR_KEY_VARIABLE = "UCM_OPERATOR_KEY"
OPERATOR_KEY_HEADER = "X-UCM-Operator-Key"


def read_operator_key(file: str | Path | None) -> str | None:
    """No message shows it."""
    try:
        text = Path(file).expanduser().read_text("latin-1") if file else None
    except OSError as error:
        raise BadInputError(
            f"cannot read the operator's key from {file} ({error.strerror}): check the path"
        ) from None
    if text is None and not (text := os.environ.get(OPERATOR_KEY_VARIABLE)):
        return None
    if not re.fullmatch("[!-~]{16,1024}", key := text.strip()):
        raise BadInputError(
            f"the operator's key in {file or OPERATOR_KEY_VARIABLE} must be 16 to 1,024 ASCII "
            "characters with no space: make one with `openssl rand -hex 32`"
        )
    return key
