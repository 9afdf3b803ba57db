"""Makes and ends pins as requests ask: by `ucm_pin`, by `kv_hints` or through the request layer."""

from typing import Any

from ucm._ids import namespace, tenant_tag
from ucm._prefix.scheduler.pins import Holder, Pinned
from ucm._prefix.scheduler.scheduler import Scheduler
from ucm.integration.vllm._engine import transfer_params
from ucm.integration.vllm._engine.kv_hints import Hints, hints_of

_OF_THE_LAYER = ""  # no client's lease has this name


def _holder(request: Any, lease: str) -> Holder:
    """A lease's name counts only with the salt, so no tenant can name another's."""
    texts = {"salt": request.cache_salt or "", "lease": lease}
    name = namespace({key: text.encode(errors="surrogatepass") for key, text in texts.items()})
    return Holder(tenant_tag(request.cache_salt), lease=name)


class Retention:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._pins = scheduler, scheduler.pins
        self._retaining: dict[str, tuple[str | None, Hints]] = {}  # each with its salt

    def arrive(self, request: Any) -> None:
        if not (hints := hints_of(request)):
            return
        for lease, invalidates in hints.releases.items():
            self._pins.release(_holder(request, lease), removes=invalidates)
            for salt, other in self._retaining.values():
                # The requests for the n choices of one prompt all have the same message.
                if salt == request.cache_salt and other.message_id != hints.message_id:
                    other.retains.pop(lease, None)
        if hints.retains:
            self._retaining[request.request_id] = request.cache_salt, hints

    def finish(self, request: Any, params: object) -> Pinned:
        """Gives what came of its `ucm_pin`."""
        _, hints = self._retaining.pop(request.request_id, (None, None))
        seconds, retention = transfer_params.pin_seconds(params)
        if seconds is None and not retention and not hints:
            return Pinned()
        if not (prompt := self._scheduler.prompt_to_pin(request.request_id)):
            return Pinned()
        is_saved = self._scheduler.saves.mark()
        for lease, life in hints.retains.items() if hints else ():
            self._pins.renew(_holder(request, lease), life)
            self._pins.add(prompt, _holder(request, lease), life, is_saved)
        if retention:
            self._pins.add(prompt, _holder(request, _OF_THE_LAYER), retention, is_saved)
        if seconds is None:
            return Pinned()
        holder = Holder(tenant_tag(request.cache_salt), transfer_params.is_operators(params))
        return self._pins.add(prompt, holder, seconds, is_saved)
