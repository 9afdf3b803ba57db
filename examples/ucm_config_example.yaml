# Every key is optional. docs/reference/settings.md has them all.
ucm_connectors:
  - ucm_connector_name: UcmPipelineStore
    ucm_connector_config:
      store_pipeline: Cache|Posix
      storage_backends: /mnt/kv
      cache_buffer_capacity_gb: 32 # for the host, whatever the number of ranks
      posix_capacity_gb: 2TB # for the directory, whoever writes to it
