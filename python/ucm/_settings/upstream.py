"""What upstream's configs may hold that UCM does another way, or not at all."""

from typing import NamedTuple

UNNEEDED_TOP_KEYS = frozenset(
    """
    enable_event_sync hybrid_layerwise_prefetch_rows hybrid_linear_attention_layerwise
    inference_duration_monitor_fake_hit_ratio load_only_first_rank use_consistency_manager
    use_request_async_load wa_dump_block_wise
    """.split()  # noqa: SIM905
)
UNNEEDED_STORE_KEYS = frozenset(
    """
    buffer_number buffer_size load_only_first_rank local_rank_size store_health tensor_layout
    gpu_kv_buffer_addrs gpu_kv_buffer_sizes use_gdr use_scatter_gather use_scatter_gatter
    recycle_enable recycle_threshold_ratio shard_data_dir storage_capacity

    cache_io_aggregation cache_load_exclusive_buffer_number cache_sdma_direct running_queue_depth
    share_buffer_enable waiting_queue_depth

    data_dir_shard_bytes posix_commit_concurrency posix_io_engine posix_lookup_concurrency
    posix_open_concurrency posix_gc_candidate_extra_percent posix_gc_check_interval_sec
    posix_gc_concurrency posix_gc_cross_instance_lock posix_gc_enable
    posix_gc_heartbeat_interval_sec posix_gc_max_recycle_count_per_shard posix_gc_precise_mode
    posix_gc_recycle_percent posix_gc_shard_sample_ratio posix_gc_stale_threshold_sec
    posix_gc_task_timeout_ms posix_gc_trigger_threshold_ratio

    ior_depth ior_entries numa_id

    compress_ratio data_type decompress_thread_num

    dump_queue_depth host_buf_pool_size load_queue_depth share_buffer_capacity_gb with_soft_pin

    drampool_resource_log_path drampool_resource_metrics_enable
    drampool_resource_metrics_interval_sec

    yuanrong_backfill_queue_depth yuanrong_backfill_worker_count
    yuanrong_dump_prerequisite_worker_count yuanrong_enable_remote_h2d yuanrong_h2d_stream_count
    yuanrong_host yuanrong_host_buffer_capacity_gb yuanrong_host_buffer_count
    yuanrong_load_worker_count yuanrong_namespace yuanrong_port yuanrong_posix_max_inflight_gb
    yuanrong_recovery_batch_size yuanrong_resource_log_path yuanrong_resource_metrics_enable
    yuanrong_resource_metrics_interval_sec yuanrong_timeout_ms yuanrong_waiting_queue_depth
    """.split()  # noqa: SIM905
)
HEALTH_KEYS = frozenset(
    """
    backoff_factor enabled failure_threshold health_check_interval_s health_check_timeout_s
    health_window_size initial_cooldown_s max_cooldown_s passive_enabled passive_failure_threshold
    passive_window_s stable_reset_after_s
    """.split()  # noqa: SIM905
)


class Substitute(NamedTuple):
    pipeline: str
    difference: str


_NO_FAKE_HITS = "a block hits only if its KV was kept"
SUBSTITUTES = {
    "Cache|Compress|Posix": Substitute(
        "Cache|Posix", "the key compression chooses the codec, and is {compression} here"
    ),
    "Cache|Fake": Substitute("Cache|Empty", _NO_FAKE_HITS),
    "Fake": Substitute("Empty", f"{_NO_FAKE_HITS}, and none is"),
    "YuanRong|Posix": Substitute(
        "Cache|Posix",
        "YuanRong is not used, so hosts share KV only through storage_backends, and each takes "
        "cache_buffer_capacity_gb of its own memory",
    ),
}
# Nothing of ours reaches these services, and a tier on this host would share no KV with others.
UNSUPPORTED_PIPELINES = ("ASU", "Delegator", "Dram", "YuanRong")


# With any of these on, no KV is saved or loaded.
DIAGNOSTICS = {
    "use_lite": "requests are recorded as a trace for `ucm replay`",
    "use_inference_duration_monitor": "UCM times no layers. Use vLLM's profiler for that",
}
