from ucm._settings.store import NFS_STORE_PIPELINE
from ucm.store._views.view import ViewTask
from ucm.store.pipeline.connector import UcmPipelineStore

UcmPcTask = ViewTask


class UcmPcStoreV1(UcmPipelineStore):
    """The V1 factory's `UcmNfsStore`."""

    _DEFAULT_PIPELINE = NFS_STORE_PIPELINE
