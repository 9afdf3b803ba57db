from ucm.store.nfsstore.nfsstore_connector import NfsTask, UcmNfsStore

__all__ = ["NfsTask", "UcmPcStore"]


class UcmPcStore(UcmNfsStore):
    """Upstream's other V0 store on a directory. Here the two are the same."""
