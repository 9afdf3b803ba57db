from ucm._settings.store import MOONCAKE_STORE_PIPELINE
from ucm.store.pipeline.connector import UcmPipelineStore


class UcmMooncakeStoreV1(UcmPipelineStore):
    """The V1 factory's `UcmMooncakeStore`."""

    _DEFAULT_PIPELINE = MOONCAKE_STORE_PIPELINE
