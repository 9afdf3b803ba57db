"""What each setting means. `harness.manual` holds these to the keys that the code takes."""

from typing import NamedTuple


class Row(NamedTuple):
    keys: str
    meaning: str
    default: str | None = None  # for one that the settings' model does not state


STORE = (
    Row(
        "store_pipeline",
        "Tiers from top to bottom, each once and four at most: `Cache` (first only), `Posix`, "
        "`NFS`, `DS3FS`, `S3`, `Mooncake`, `Empty` (last only), or [your "
        "own](backends.md#your-own)",
        default=("`Cache|Posix`"),
    ),
    Row(
        "storage_backends",
        "The directory, made if need be; `~` is expanded, [variables are not](#names). Up to 64, "
        "as a list or joined by `:`, spread the I/O over several mounts and share one budget. "
        "If they are different file systems, empty them before you change the list: files that "
        "it no longer leads to are neither read nor evicted. A read-only store serves hits",
        default=("`$XDG_CACHE_HOME/ucm`"),
    ),
    Row(
        "posix_capacity_gb",
        "The directory's budget, whoever writes to it. 0 is unlimited. Use may pass it by a "
        "tenth while eviction catches up. Once one is set, only "
        "[`ucm resize`](deployment.md#the-disk) lowers or lifts it",
        default=("As recorded in the directory; at first, half its free space"),
    ),
    Row(
        "nfs_storage_backends nfs_capacity_gb",
        "The same for `NFS`. The directory is required if the pipeline also has `Posix`",
        default=("The two above"),
    ),
    Row(
        "ds3fs_storage_backends ds3fs_capacity_gb",
        "The same for `DS3FS`",
        default=("The same"),
    ),
    Row(
        "s3_url s3_endpoint s3_region s3_addressing",
        "See [S3](backends.md#s3)",
        default=(""),
    ),
    Row(
        "master_server_address metadata_server local_hostname protocol device_name "
        "global_segment_size global_segment_size_gb local_buffer_size local_buffer_size_gb "
        "replica_num",
        "See [Mooncake](backends.md#mooncake)",
        default=(""),
    ),
    Row(
        "tier_directory",
        "Where the libraries of [your own tiers](backends.md#your-own) are",
        default=("The loader's search path"),
    ),
    Row(
        "io_direct",
        "Bypass the page cache, where the file system allows it. Also `use_direct`",
        default=("`false`"),
    ),
    Row(
        "posix_data_trans_concurrency",
        "Threads that read lower tiers. Half as many write, from 4 to 64. Also `stream_number` "
        "and `transferStreamNumber`",
        default=("8; 32 with any tier beyond Posix"),
    ),
    Row(
        "cache_buffer_capacity_gb",
        "Cache's size for the whole host; 0 is the default. "
        "It is all taken, in the background. The budget of the"
        " pool's creator wins, cut to what the machine has. Without huge pages, each worker "
        "also needs 2 MiB of page tables per GiB",
        default=(
            "The least of 32 GiB, a quarter of free memory and half of "
            "[spare `/dev/shm`](deployment.md#shared-memory)"
        ),
    ),
    Row(
        "cache_load_backend_only",
        "Go without Cache, so that every load reads a lower tier. For measuring that tier",
        default=("`false`"),
    ),
    Row(
        "cache_directory",
        "The tmpfs that holds Cache's pool",
        default=("`/dev/shm`"),
    ),
    Row(
        "cache_stream_number",
        "Threads that copy between Cache and the engine, each way",
        default=("One a core, up to 8; 12 with a GPU"),
    ),
    Row(
        "unique_id",
        "Stores share a pool, 128 at most, if they agree on this and on their lower tiers",
        default=("None"),
    ),
    Row(
        "share_with_group",
        "Open new files and the pool to the process's group. KV reveals prompts, so by default "
        "they are the user's alone",
        default=("`false`"),
    ),
    Row(
        "timeout_ms",
        "The deadline of a task, and of each call to a lower tier",
        default=("30000"),
    ),
    Row(
        "cpu_affinity_cores",
        "Cores for UCM's threads: a list, or text such as `0,4-7`",
        default=("Those of the process"),
    ),
    Row(
        "device device_id",
        "For [programs that open a store](api.md): `host`, `cuda`, or `none` for lookups alone."
        " The connector sets both itself",
        default=("`host`, 0"),
    ),
)

CONNECTOR = (
    Row(
        "chunk_tokens",
        "Smaller blocks are stored together, up to this many tokens or 256 blocks. Instances "
        "share KV only if they agree on it",
    ),
    Row(
        "hash",
        "For block ids. `md5` can be made to collide, so it is only for trusted prompts",
    ),
    Row(
        "weights_id",
        "Names weights that UCM cannot read (dummy, streamed, remote). Without it their cache "
        "is private to the run. Change it whenever they change. It is [text](#names)",
    ),
    Row(
        "static_weights",
        "Promise that the model's weights never change in a running server. UCM then does not "
        "[check them](weights.md#updates-in-a-running-server)",
    ),
    Row(
        "trust_media_uuids",
        "Promise that vLLM's name for a media item, which may be a client's UUID, always stands "
        "for the same contents. UCM then does not hash them, and can cache media with "
        "`--mm-processor-cache-type shm`",
    ),
    Row(
        "lookup_timeout_ms",
        "How long a request waits for a lower tier's answer before it counts as a miss",
    ),
    Row(
        "hand_off_timeout_ms",
        "How long [a decoder](deployment.md#prefill-and-decode-apart) waits for its prefiller's"
        " next block before it computes the rest",
    ),
    Row(
        "recompute_if_faster",
        "[Compute the part of a hit](architecture.md#load-or-recompute) that a lower tier would"
        " be slower to load. `false` always loads",
    ),
    Row(
        "persist_token_threshold",
        "A request that has fewer tokens than this when it is scheduled is neither looked up nor "
        "saved",
    ),
    Row(
        "load_tokens_threshold",
        "A hit that adds this many tokens or fewer to what vLLM's own cache has is computed, not "
        "loaded",
    ),
    Row("hit_ratio", "For benchmarks: a hit ends within this share of its prompt"),
    Row(
        "use_layerwise",
        "[Compute each layer as it lands](architecture.md#loading-by-layer), for hits in Cache."
        " Naming `UCMLayerWiseConnector` turns it on, and `UCMDirectConnector` off. It warns, and "
        "loads whole blocks, with several KV-cache groups, windows or states, without Cache, on "
        "the torch path, or where [blocks cannot be held](architecture.md#a-request)",
    ),
    Row(
        "ucm_sparse_config",
        "[Sparse attention](sparse.md), [Blend](blend.md) or [ReRoPE](rerope.md), with its options",
        default=("None"),
    ),
    Row(
        "ucm_serving",
        "[The request layer](serving.md), with its settings",
        default=("None"),
    ),
    Row(
        "transfer_path",
        "`torch` copies through torch even where the native path works",
    ),
    Row(
        "enable_metrics",
        "`false` keeps the connector's metrics out of vLLM's `/metrics`",
    ),
    Row(
        "metrics_config_path",
        "Upstream's [file of metrics](metrics.md#upstreams-interfaces). `metrics_config` may hold "
        "the file's contents instead, and wins if both are given",
    ),
)

SERVING = (
    Row(
        "max_concurrent",
        "Requests in the engine. Priority orders only those that wait here, so lower it if the "
        "engine's memory holds fewer",
        default=("vLLM's `max_num_seqs`, times its data-parallel size"),
    ),
    Row(
        "max_queue_size",
        "Waiting requests. Hits and shared requests take no place",
    ),
    Row(
        "ageing_seconds",
        "A step of priority is worth this much waiting, so none starves",
    ),
    Row(
        "request_timeout",
        "Seconds from arrival to the last token",
        default=("None; 300 in the handler"),
    ),
    Row(
        "max_retry_attempts retry_delay_seconds",
        "For a living engine's errors before the first token",
    ),
    Row(
        "cache_path",
        "A file or its folder, on a local disk. A host's processes may share it",
        default=("`$XDG_CACHE_HOME/ucm/answers.sqlite3`"),
    ),
    Row(
        "cache_capacity",
        "Of the file; its log takes about 4 MiB more. What was used longest ago goes first",
        default=("`1GiB`"),
    ),
    Row(
        "cache_ttl_seconds",
        "An answer's life. A hit does not renew it",
    ),
    Row(
        "lookup_timeout",
        "Seconds for a lookup, verifier included, before it is a miss",
    ),
    Row(
        "embedding_model",
        "A Hugging Face repository or a folder with `onnx/model.onnx` and `tokenizer.json`; its"
        " tokens are averaged. After a change, older answers hit only exactly",
    ),
    Row(
        "similarity_threshold",
        "The least cosine of a similar hit",
    ),
    Row(
        "verifier",
        "`model`, or a function `verifier(prompt, hit) -> bool`, in YAML as `package.module:name`",
    ),
    Row(
        "draft_threshold draft_tokens",
        "The least cosine of a draft, and the most tokens guessed in a step",
    ),
    Row(
        "tenant_header",
        "See above",
    ),
    Row(
        "model engine_args result_ttl_seconds",
        "For the handler: vLLM's `AsyncEngineArgs`, and how long a result waits for `get_result`",
    ),
)

FEATURES = (
    Row(
        "enable_caching enable_cache_deduplication",
        "Store answers; share generations",
    ),
    Row(
        "enable_sampled_reuse",
        "As if every request said `use-cache`",
    ),
    Row(
        "enable_similarity_search enable_drafts",
        "See below",
    ),
    Row(
        "enable_detailed_logging",
        "A line for each request, with its metrics and no text",
    ),
)
