"""UCM's settings, from where upstream's back end takes them."""

import os
from collections.abc import Mapping
from typing import Any

from ucm._errors import BadInputError
from ucm._settings.config import FILE_KEY, ConnectorConfig, read_config
from ucm._settings.config_file import read_config_file

KEY = "kv_connector_extra_config"
_FILE_VARIABLE = "UNIFIEDCACHE_CONFIG_FILE"


def check_features(config: ConnectorConfig) -> None:
    if config.sparse or config.blend or config.serving:
        key = "ucm_serving" if config.serving else "ucm_sparse_config"
        raise BadInputError(f"{key} works only with vLLM: remove it from SGLang's config")


def config_from(extra_config: Mapping[str, Any]) -> ConnectorConfig:
    if KEY not in extra_config and (file := os.environ.get(_FILE_VARIABLE)):
        content = read_config_file(file, _FILE_VARIABLE)
        config = read_config(content.get(KEY, {FILE_KEY: file}))
    else:
        config = read_config(extra_config.get(KEY))
    check_features(config)
    return config
