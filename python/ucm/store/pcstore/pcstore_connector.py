from ucm.store.nfsstore.nfsstore_connector import UcmNfsStore


class UcmPcStore(UcmNfsStore):
    """Upstream's other V0 store on a directory. Here the two are the same."""
