"""What each setting means. `scripts.manual` checks these against the keys that the code takes."""

from typing import NamedTuple


class Row(NamedTuple):
    keys: str
    meaning: str
    default: str | None = None  # for one that the settings' model does not state


STORE = (
    Row(
        "store_pipeline",
        "The [tiers](tiers.md) from top to bottom, joined by `|`: `Cache` (only first), "
        "`Posix`, `NFS`, `DS3FS`, `S3`, `Valkey`, `Mooncake`, `Empty` (only last), or [your "
        "own](../guides/custom-tier.md). A pipeline has at most four tiers, and each only once",
        default="`Cache|Posix`",
    ),
    Row(
        "storage_backends",
        "The directory, which UCM creates if need be. UCM expands `~`, but [no "
        "variables](#text-values). A list of up to 64 directories, or several joined by `:`, "
        "spreads the I/O and shares one budget. If they are on different file systems, empty "
        "them before you change the list, because UCM neither reads nor evicts a file that the "
        "new list places elsewhere. A read-only directory still serves hits",
        default="`$XDG_CACHE_HOME/ucm`",
    ),
    Row(
        "posix_capacity_gb",
        "The directory's budget, for all its writers together. 0 is unlimited. Use may exceed "
        "the budget by a tenth while eviction catches up. Once a budget is set, only [`ucm "
        "resize`](../guides/sizing.md#the-disk) can lower or remove it",
        default="The budget recorded in the directory; at first, half of its free space",
    ),
    Row(
        "posix_daily_write_gb",
        "The directory's [write budget](../guides/sizing.md#limit-the-writes): how much all its "
        "writers together may write in a day. 0 is unlimited",
        default="Unlimited",
    ),
    Row(
        "nfs_storage_backends nfs_capacity_gb nfs_daily_write_gb",
        "The directory and budgets of `NFS`. The directory is required if the pipeline also has "
        "`Posix`",
        default="The three keys above",
    ),
    Row(
        "ds3fs_storage_backends ds3fs_capacity_gb ds3fs_daily_write_gb",
        "The directory and budgets of `DS3FS`",
        default="As for `NFS`",
    ),
    Row("s3_url s3_endpoint s3_region s3_addressing", "See [S3](tiers.md#s3)", default=""),
    Row(
        "valkey_url valkey_prefix valkey_username valkey_password_file valkey_ca_file "
        "valkey_cert_file valkey_key_file",
        "See [Valkey](tiers.md#valkey)",
        default="",
    ),
    Row(
        "master_server_address metadata_server local_hostname protocol device_name "
        "global_segment_size global_segment_size_gb local_buffer_size local_buffer_size_gb "
        "replica_num",
        "See [Mooncake](tiers.md#mooncake)",
        default="",
    ),
    Row(
        "tier_directory",
        "The folder that holds the libraries of [your own tiers](../guides/custom-tier.md)",
        default="The loader's search path",
    ),
    Row(
        "compression",
        "How KV is [compressed](../guides/compression.md) below Cache: `lossless`, `none`, or the "
        "lossy `int8` and `k6v4`",
        default="`lossless`",
    ),
    Row(
        "encryption_key_file",
        "A file of one or two keys, with which KV is [encrypted](../guides/encryption.md) below "
        "Cache",
        default="No encryption",
    ),
    Row(
        "max_age",
        "KV is never served once it is older than this, counted from when it was computed. Give "
        "seconds, or a time such as `12h` or `30d`. Engines also "
        "[remove it](../guides/removing-data.md#old-records), and stored answers obey it too",
        default="No limit",
    ),
    Row(
        "tenant_quota",
        "The most that any one tenant may take of Cache, and of each directory's budget, as `0.25` "
        "or `25%`. Requests without a tenant have no [quota](../guides/sizing.md#tenants-quotas)",
        default="No quota",
    ),
    Row(
        "io_direct",
        "Bypasses the page cache, where the file system allows it. `use_direct` is another name"
        " for this key",
        default="`false`",
    ),
    Row(
        "posix_data_trans_concurrency",
        "The number of threads that read lower tiers. Half as many threads write, but at least "
        "4 and at most 64. `stream_number` and `transferStreamNumber` are other names for this "
        "key",
        default="8; 32 with any lower tier other than `Posix`",
    ),
    Row(
        "cache_buffer_capacity_gb",
        "Cache's size for the whole host. 0 selects the default. UCM allocates all of it, in "
        "the background. The process that creates the pool decides its size, which is cut to "
        "what the machine has. Without huge pages, each worker also needs 2 MiB of page tables "
        "for each GiB",
        default=(
            "The least of 32 GiB, a quarter of the free memory and half of [the spare room in "
            "`/dev/shm`](../guides/sizing.md#shared-memory)"
        ),
    ),
    Row(
        "cache_load_backend_only",
        "Runs without Cache, so that every load reads a lower tier. Use it to measure that tier",
        default="`false`",
    ),
    Row("cache_directory", "The tmpfs that holds Cache's pool", default="`/dev/shm`"),
    Row(
        "cache_persist",
        "Keeps Cache's pool when its last user closes it, so that the next start finds it warm. "
        "Otherwise it stays only after a kill. `ucm free` removes it",
        default="`false`",
    ),
    Row(
        "cache_stream_number",
        "The number of threads that copy between Cache and the engine, in each direction",
        default="One for each core, up to 8; 12 with a GPU",
    ),
    Row(
        "unique_id",
        "Stores share a pool only if they have the same value here and the same lower tiers. At"
        " most 128 stores can share one pool",
        default="None",
    ),
    Row(
        "share_with_group",
        "Gives the process's group access to new files and to the pool. By default only the "
        "user has access, because KV reveals prompts",
        default="`false`",
    ),
    Row("timeout_ms", "The deadline of a task, and of each call to a lower tier", default="30000"),
    Row(
        "cpu_affinity_cores",
        "The cores that UCM's threads may use, as a list or as text such as `0,4-7`",
        default="The process's cores",
    ),
    Row(
        "device device_id",
        "Only for [programs that open a store](api.md#opening-a-store), since the connector "
        "sets both itself. The device is `host`, `cuda`, or `none` for a store that only does "
        "lookups",
        default="`host`, 0",
    ),
)

CONNECTOR = (
    Row(
        "chunk_tokens",
        "The size of a record. UCM stores consecutive blocks together, up to this many tokens "
        "or 256 blocks. Engines share KV only if they have the same value",
    ),
    Row(
        "hash",
        "The hash function for block ids. An attacker can make `md5` collide, so use that only "
        "if you trust every prompt",
    ),
    Row(
        "weights_id",
        "A [text](#text-values) name for the weights, which replaces [the hash of their "
        "files](weights.md). Without it, the cache of weights that UCM cannot read (dummy, "
        "streamed or remote) is private to one run. You must change it whenever the weights "
        "change",
    ),
    Row(
        "static_weights",
        "Declares that the weights never change in a running server. UCM then does not [check "
        "them](weights.md#updates-in-a-running-server)",
    ),
    Row(
        "trust_media_uuids",
        "Declares that vLLM's name for a media item, which may be a client's UUID, always means"
        " the same contents. UCM then does not hash the contents, and can cache media with "
        "`--mm-processor-cache-type shm`",
    ),
    Row(
        "lookup_timeout_ms",
        "How long a request waits for a lower tier's lookup before that counts as a miss",
    ),
    Row(
        "hand_off_timeout_ms",
        "How long [a decoder](../guides/prefill-decode.md) waits for its prefiller's next block"
        " before it computes the rest",
    ),
    Row(
        "recompute_if_faster",
        "[Computes the part of a hit](../internals/request.md#load-or-recompute) that would "
        "take longer to load. With `false`, UCM always loads",
    ),
    Row(
        "persist_token_threshold",
        "UCM neither looks up nor saves a request that has fewer tokens than this when it is "
        "scheduled",
    ),
    Row(
        "load_tokens_threshold",
        "If a hit adds only this many tokens or fewer to what vLLM's own cache has, vLLM "
        "computes them instead",
    ),
    Row("hit_ratio", "Limits each hit to this share of its prompt. It is meant for benchmarks"),
    Row(
        "use_layerwise",
        "For hits in Cache, [computes each layer as soon as its KV has "
        "arrived](../internals/request.md#loading-by-layer). The connector name "
        "`UCMLayerWiseConnector` turns this on, and `UCMDirectConnector` turns it off. UCM "
        "warns and loads whole blocks instead if the model has several KV-cache groups, sliding"
        " windows or recurrent states, if there is no Cache, on the torch path, and in [engines"
        " that cannot hold blocks](../internals/request.md#engines-that-cannot-hold-blocks)",
    ),
    Row(
        "clients",
        "Holds [the limits on clients' pins and priority](#clients-limits)",
        default="None",
    ),
    Row(
        "operator_key_file",
        "A file with the key that turns on [the operator's routes](operator-routes.md)",
        default="The key in `UCM_OPERATOR_KEY`, if any",
    ),
    Row(
        "ucm_sparse_config",
        "Turns on [sparse attention](../guides/sparse-attention.md), "
        "[Blend](../guides/blend.md) or [ReRoPE](../guides/rerope.md), and holds its options",
        default="None",
    ),
    Row(
        "ucm_serving",
        "Turns on [the request layer](request-layer.md), and holds its settings",
        default="None",
    ),
    Row(
        "transfer_path",
        "`torch` copies KV through torch even where [the native "
        "path](../internals/architecture.md#devices) works",
    ),
    Row(
        "enable_record_traces",
        "Records the server's requests as [a trace](../guides/sizing.md#record-a-trace) for "
        "`ucm replay`. The trace holds no text",
    ),
    Row("trace_directory", "Where traces are written", default="`$XDG_CACHE_HOME/ucm/traces`"),
    Row(
        "trace_capacity",
        "Recording stops when the traces in that directory reach this size",
        default="`256MiB`",
    ),
    Row("enable_metrics", "`false` keeps the connector's metrics out of vLLM's `/metrics`"),
    Row(
        "metrics_config_path",
        "The path of [a metrics file in upstream's format](metrics.md#upstreams-interfaces). "
        "`metrics_config` may hold the file's contents instead, and wins if both are given",
    ),
)

CLIENTS = (
    Row("max_pin_seconds", "The longest that a client's pin lasts. 0 forbids pins"),
    Row("max_pin_share", "The share of Cache that one tenant's pins may take, up to 0.5"),
    Row("total_pin_share", "The share of Cache that all clients' pins may take, up to 0.5"),
    Row(
        "max_priority",
        "The highest priority that a client gets: `low`, `normal`, `high` or `urgent`. It binds "
        "the request layer's queue, and also keeps vLLM's own `priority` from going below 1, 0 "
        "or -1. `urgent` leaves that alone",
    ),
    Row(
        "tenants",
        "Other values of the three `max_` keys for single tenants, each under its "
        "`tenant_header`'s value or under `tag:` and its tag",
    ),
)

SERVING = (
    Row(
        "max_concurrent",
        "The most requests that are in the engine at once. Priority orders only the requests "
        "that wait in UCM's queue, so lower this if the engine's memory holds fewer",
        default="vLLM's `max_num_seqs`, times its data-parallel size",
    ),
    Row(
        "max_queue_size",
        "The most requests that may wait. Hits and coalesced requests do not count",
    ),
    Row(
        "ageing_seconds",
        "A request gains one level of priority for each such wait, so that none starves",
    ),
    Row(
        "request_timeout",
        "The seconds allowed from a request's arrival to its last token",
        default="None; 300 in the Python handler",
    ),
    Row(
        "max_retry_attempts retry_delay_seconds",
        "How often, and after what delay, UCM retries a request that fails before its first "
        "token while the engine is alive",
    ),
    Row(
        "cache_path",
        "The answer cache's file or its folder, on a local disk. The processes of one host may "
        "share it",
        default="`$XDG_CACHE_HOME/ucm/answers.sqlite3`",
    ),
    Row(
        "cache_capacity",
        "The file's budget. Its write-ahead log takes about 4 MiB more. The least recently used"
        " answers are evicted first",
        default="`1GiB`",
    ),
    Row("cache_ttl_seconds", "How long an answer is kept. A hit does not renew it"),
    Row(
        "lookup_timeout",
        "The seconds that a lookup may take, including the verifier, before it counts as a miss",
    ),
    Row(
        "embedding_model",
        "A Hugging Face repository or a folder that has `onnx/model.onnx` and `tokenizer.json`."
        " UCM averages its token embeddings. After you change it, older answers hit only "
        "exactly",
    ),
    Row("similarity_threshold", "The lowest cosine similarity of a similar hit"),
    Row(
        "verifier",
        "[A last check of each similar hit](../guides/similar-hits.md#add-a-verifier): `model`,"
        " or a function `verifier(prompt, hit) -> bool`, which YAML names as "
        "`package.module:name`",
    ),
    Row(
        "draft_threshold draft_tokens",
        "The lowest cosine similarity of an answer that is used as a draft, and the most tokens"
        " proposed in one step",
    ),
    Row("tenant_header", "The request header that names [the tenant](#tenants)"),
    Row(
        "model engine_args result_ttl_seconds",
        "Only for the Python handler: the model, vLLM's `AsyncEngineArgs`, and how long a "
        "result waits for `get_result`",
    ),
)

FEATURES = (
    Row("enable_caching", "Stores answers, and serves them again"),
    Row("enable_cache_deduplication", "Lets identical concurrent requests share one generation"),
    Row("enable_sampled_reuse", "Treats every request as if it said `use-cache`"),
    Row("enable_similarity_search", "Turns on [similar hits](../guides/similar-hits.md)"),
    Row("enable_drafts", "Turns on [drafts](../guides/drafts.md)"),
    Row(
        "enable_detailed_logging",
        "Logs a line for each request, with its metrics but none of its text",
    ),
)
