"""What a worker removes from its host unasked: erased tenants, and records past `max_age`."""

from ucm._inspection.answers import answers_file_of
from ucm._inspection.follower import Follower
from ucm._inspection.sweep import Sweeper
from ucm._settings.config import ConnectorConfig


class Upkeep:
    def __init__(self, config: ConnectorConfig) -> None:
        """Before each worker opens the store."""
        self._jobs = (Follower(config.store, answers_file_of(config)), Sweeper(config.store))

    def start(self) -> None:
        """In one worker on each host. Only once the store is open, or that would take a left-over
        pool for one in use, and keep its old size."""
        for job in self._jobs:
            job.start()

    def close(self) -> None:
        for job in self._jobs:
            job.close()
