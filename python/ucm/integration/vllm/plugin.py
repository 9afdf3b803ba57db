"""vLLM's general plug-in. It names the connectors, and adds UCM's middleware to a server."""

import contextlib
import importlib
from typing import Any

from ucm.integration.vllm._engine.transfer_config import CONNECTORS, fields_of, ucm_settings
from ucm.integration.vllm._patches import api_server


def register() -> None:
    # An engine without UCM must start on any vLLM. One with it gets its error from `_prepare`.
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        for name, module in CONNECTORS.items():
            with contextlib.suppress(ValueError):  # vLLM-Ascend registers the name itself
                KVConnectorFactory.register_connector(name, f"ucm.integration.vllm.{module}", name)
    api_server.before_configuring(_prepare)


def _prepare(engine_args: Any) -> None:
    """An engine that does not use UCM imports no more of it."""
    transfer = engine_args.kv_transfer_config
    if (given := ucm_settings(transfer)) is None:
        return
    # It checks vLLM. Here that happens once, and before any weights are loaded.
    importlib.import_module("ucm.integration.vllm.ucm_connector")
    from ucm._operator_key import read_operator_key
    from ucm._settings.config import read_config
    from ucm._shared_memory import pool_directory, reclaim_pools
    from ucm.integration.vllm._engine.replicas import note_local_engines
    from ucm.integration.vllm._engine.start_up import stopping_start_up

    # vLLM's default fails the request. Inside a MultiConnector, UCM sees only its own config.
    fields_of(transfer)["kv_load_failure_policy"] = "recompute"
    note_local_engines(engine_args)
    with stopping_start_up():
        config = read_config(given)
        # vLLM's executor asks for shared memory before any store opens.
        reclaim_pools(pool_directory(config.store))
        if settings := config.serving:
            from ucm.integration.vllm._serving import drafts
            from ucm.serving._answers import load_models

            load_models(settings)
            if settings.features.enable_drafts:
                drafts.switch_on(engine_args, settings.draft_tokens)
        if settings or api_server.may_build_app():
            read_operator_key(config.options.operator_key_file)
            api_server.while_building_app(_add_middleware)


def _add_middleware(app: Any) -> None:
    import vllm.envs

    from ucm._operator_key import read_operator_key
    from ucm._settings.config import read_config
    from ucm.integration.vllm._serving.idle_metrics import IdleMetrics
    from ucm.serving._http.callers import Callers

    arguments = app.state.args
    if (given := ucm_settings(getattr(arguments, "kv_transfer_config", None))) is None:
        return
    config = read_config(given)
    app.add_middleware(IdleMetrics, config=config)
    operator_key = read_operator_key(config.options.operator_key_file)
    api_keys = set(filter(None, arguments.api_key or [vllm.envs.VLLM_API_KEY]))
    if config.serving:
        from ucm.serving._http.middleware import Middleware

        app.add_middleware(Middleware, settings=config.serving)
    if operator_key:
        from ucm.serving._http.operator_routes import OperatorRoutes

        app.add_middleware(OperatorRoutes, config)
    app.add_middleware(Callers, config, api_keys, operator_key)  # the last one runs first
