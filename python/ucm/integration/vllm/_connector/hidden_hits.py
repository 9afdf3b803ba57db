"""Has vLLM ask about a request again, as if its own prefix cache had nothing of it.

Its switch for that also voids a connector's answer, even one that says to ask again. So it is on
only from the end of a step until the request's next match.
"""

from typing import Any

from ucm.integration.vllm._engine import compat


class HiddenHits:
    def __init__(self) -> None:
        self._requests: dict[str, Any] = {}

    def hide(self, request: Any) -> None:
        self._requests[request.request_id] = request

    def end_step(self) -> None:
        for request in self._requests.values():
            compat.skip_own_cache(request, skips=True)

    def show(self, request: Any) -> None:
        if self._requests.pop(request.request_id, None) is not None:
            compat.skip_own_cache(request, skips=False)
