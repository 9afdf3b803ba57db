"""Settings whose values name something, so that every character counts."""

import datetime
import numbers
import re
from collections.abc import Mapping
from typing import Any

from ucm._errors import BadInputError

NAME_KEYS = frozenset(
    """
    weights_id unique_id storage_backends nfs_storage_backends ds3fs_storage_backends
    cache_directory tier_directory s3_url cache_path embedding_model tenant_header trace_directory
    operator_key_file encryption_key_file valkey_prefix valkey_username valkey_ca_file
    valkey_cert_file valkey_key_file
    """.split()  # noqa: SIM905
)
_VARIABLE = re.compile(r"\$[{(A-Za-z_]|\{\{")


def check_names(settings: Mapping[str, Any]) -> None:
    for key in sorted(NAME_KEYS & settings.keys()):
        value = settings[key]
        for name in value if isinstance(value, list | tuple) else [value]:
            if isinstance(name, numbers.Number | datetime.date):
                raise BadInputError(
                    f"{key} was read as {name!s:.100}, not as text, so its spelling may be lost: "
                    "put it in quotes"
                )
            if isinstance(name, str) and _VARIABLE.search(name):
                raise BadInputError(
                    f"{key} is {name!r:.100}, and UCM expands no variable or template: write the "
                    "value out"
                )
