"""What a worker removes from its host unasked: erased tenants, and records past `max_age`."""

from ucm._inspection.answers import answers_file_of
from ucm._inspection.follower import Follower
from ucm._inspection.sweep import Sweeper
from ucm._settings.config import ConnectorConfig


class Upkeep:
    def __init__(self, config: ConnectorConfig, *, is_first: bool) -> None:
        """Before each worker opens the store. Only its engine's first on the host goes on."""
        self._jobs = (Follower(config.store, answers_file_of(config)), Sweeper(config.store))
        for job in self._jobs:
            if is_first:
                job.start()
            else:
                job.close()

    def close(self) -> None:
        for job in self._jobs:
            job.close()
