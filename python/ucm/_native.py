"""Every ctypes signature of libucmkv. They mirror include/ucm/*.h and src/python_abi.h."""

import ctypes
import errno
import os
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

import ucm
from ucm._errors import BadInputError, StoreError

ABI = 1
ID_BYTES = 16
ROPE_TILE = 64
DTYPES = ("torch.float32", "torch.float16", "torch.bfloat16")  # in the order of enum ucm_dtype
HAND_OFF = 1
MAX_RECORD_BLOCKS = 256
MAX_SHARDS = 4096
MAX_SEGMENTS = 65536
MAX_QUESTION_BYTES = 4096
MAX_METRICS = 512
MAX_CLAUSES = 4
MAX_NEIGHBOURS = 8
DRAFT_START = -1
DRAFT_CONTEXT = 32

Id = c_uint8 * ID_BYTES


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_char_p), ("bytes", c_size_t))


class Extra(ctypes.Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("row_bytes", c_uint32),
        ("token", c_uint64),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )


class Prompt(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("parent", Id),
        ("first_token", c_uint64),
        ("tokens", c_void_p),
        ("token_count", c_size_t),
        ("extras", POINTER(Extra)),
        ("extra_count", c_size_t),
        ("block_tokens", c_uint32),
        ("lookahead", c_uint32),
        ("hash", c_uint32),
    )


class Setting(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("value", c_char_p))


class Stats(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("damaged_records", c_uint64),
        ("dropped_records", c_uint64),
        ("cache_capacity_bytes", c_uint64),
        ("cache_ready_bytes", c_uint64),
        ("cache_used_bytes", c_uint64),
        ("cache_pinned_records", c_uint64),
        ("cache_pinned_bytes", c_uint64),
    )


class Part(ctypes.Structure):
    _fields_ = (
        ("group", c_uint32),
        ("first_layer", c_uint32),
        ("layers", c_uint32),
        ("first_head", c_uint32),
        ("heads", c_uint32),
        ("total_heads", c_uint32),
    )


class ShardShape(ctypes.Structure):
    _fields_ = (
        ("element", ctypes.c_uint16),
        ("heads", ctypes.c_uint16),
        ("channels", ctypes.c_uint16),
        ("key_channels", ctypes.c_uint16),
    )


class LayoutSpec(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("parts", POINTER(Part)),
        ("part_count", c_uint32),
        ("record_blocks", c_uint32),
        ("shard_count", c_uint32),
        ("shard_segments", POINTER(c_uint32)),
        ("segment_bytes", POINTER(c_uint64)),
        ("heads_are_runs", c_uint32),
        ("shard_shapes", POINTER(ShardShape)),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("layout", c_void_p),
        ("ids", c_char_p),
        ("count", c_size_t),
        ("position", c_uint64),
        ("used_at_ns", c_uint64),
        ("first_shard", c_uint32),
        ("shard_count", c_uint32),
        ("addresses", c_void_p),
        ("address_count", c_size_t),
        ("stream", c_uint64),
        ("event", c_uint64),
        ("name_space", Id),
        ("flags", c_uint64),
        ("tenant", Id),
    )


class BridgeRequest(ctypes.Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("replace", c_uint32),
        ("keys", c_void_p),
        ("key_count", c_size_t),
        ("runs", POINTER(c_size_t)),  # an address and a length for each
        ("run_count", c_size_t),
        ("offset", c_uint64),
        ("found", c_void_p),
        ("filled_bytes", c_uint64),
        ("result", c_int32),
        ("reason", c_char * 512),
    )


class SparseModel(ctypes.Structure):
    """This and the next two mirror src/sparse/types.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("caches", "head_offsets", "token_offsets")),
        ("channel_offsets", c_void_p),
        ("page_stride", c_int64),
        *((name, c_int) for name in ("dtype", "block_tokens", "head_size", "kv_heads")),
        *((name, c_int) for name in ("query_heads", "tokens_adjoin")),
        ("scale", c_float),
        *((name, c_int) for name in ("summary", "bits", "channels", "merge", "votes", "is_plain")),
        *((name, c_int) for name in ("group_tokens", "hash_bits", "unit_stride", "head_bytes")),
        ("page_summaries", c_int),
    )


class SparseRow(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("pages", "queries", "scores", "chosen")),
        *((name, c_int) for name in ("input", "length", "first", "end", "keep", "summarised")),
        *((name, c_int) for name in ("step", "picks")),
    )


class SparseBatch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("rows", "inputs", "table")),
        *((name, c_int) for name in ("table_stride", "count")),
    )


class SparseSlots(ctypes.Structure):
    _fields_ = (("holders", c_void_p), ("live", c_void_p), ("count", c_int))


class Packing(ctypes.Structure):
    """This and the next two mirror src/rope/rope.h."""

    _fields_ = tuple((name, c_void_p) for name in ("heads", "tokens", "channels"))


class RopeModel(ctypes.Structure):
    _fields_ = (
        ("caches", c_void_p),
        *((name, Packing) for name in ("keys", "values")),
        *((name, c_void_p) for name in ("order", "turns", "tile_columns")),
        ("page_stride", c_int64),
        *((name, c_int) for name in ("dtype", "block_tokens", "head_size", "kv_heads")),
        *((name, c_int) for name in ("query_heads", "key_tokens_adjoin", "value_channels_adjoin")),
        *((name, c_int) for name in ("window", "max_lanes")),
    )


class RopeBatch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("starts", "positions", "scales", "table")),
        *((name, c_int) for name in ("table_stride", "requests")),
    )


class Reading(ctypes.Structure):
    """Mirrors src/base/metrics.h."""

    _fields_ = (
        ("kind", c_uint32),
        ("name", c_char_p),
        ("labels", c_char_p),
        ("value", c_double),
        ("sample_count", c_size_t),
        ("samples", POINTER(c_double)),
    )


class Bytes(ctypes.Structure):
    """This and the next two mirror src/answers/types.h."""

    _fields_ = (("data", c_void_p), ("size", c_size_t))


class Question(ctypes.Structure):
    _fields_ = (
        *((name, Id) for name in ("tenant", "tag", "partition", "scope", "key")),
        ("text", c_char_p),
        ("text_bytes", c_size_t),
        ("vector", c_void_p),
        ("dimensions", c_uint32),
        ("max_age_ns", c_int64),
    )


class Answer(ctypes.Structure):
    _fields_ = (
        ("key", Id),
        ("age_ns", c_int64),
        ("similarity", c_float),
        *((name, Bytes) for name in ("question", "text", "reply")),
    )


class Draft(ctypes.Structure):
    _fields_ = tuple((name, c_size_t) for name in ("first", "count", "matched"))


class TierInfo(ctypes.Structure):
    """This and the next three mirror src/inspect/types.h."""

    _fields_ = (
        ("name", c_char_p),
        ("paths", c_char_p * 64),
        *((name, c_uint32) for name in ("path_count", "medium", "state", "steps")),
        *((name, c_uint64) for name in ("budget", "daily_writes", "daily_write_budget")),
        ("origin", c_uint32),
        ("failure", c_char * 1024),
    )


class TenantChoice(ctypes.Structure):
    _fields_ = (("tenant", Id), ("before_ns", c_int64))


class ScanOptions(ctypes.Structure):
    _fields_ = (
        ("namespaces", c_char_p),
        ("namespace_count", c_size_t),
        ("tenants", POINTER(TenantChoice)),
        ("tenant_count", c_size_t),
        *((name, c_int64) for name in ("used_before_ns", "created_before_ns")),
        *((name, c_bool) for name in ("by_namespace", "only_format_1", "verifies", "only_damaged")),
        *((name, c_bool) for name in ("removes", "removes_below")),
    )


class TenantTotals(ctypes.Structure):
    _fields_ = (("tenant", Id), ("records", c_uint64), ("bytes", c_uint64))


class NamespaceTotals(ctypes.Structure):
    _fields_ = (
        ("name_space", Id),
        *((name, c_uint64) for name in ("records", "blocks", "bytes")),
        *((name, c_int64) for name in ("oldest_ns", "newest_ns")),
    )


class ScanResult(ctypes.Structure):
    _fields_ = (
        ("namespaces", POINTER(NamespaceTotals)),
        ("namespace_count", c_size_t),
        ("tenants", POINTER(TenantTotals)),
        ("tenant_count", c_size_t),
        ("format_1", c_uint64),
        *((name, c_uint64) for name in ("damaged", "damaged_bytes", "newer", "failures")),
        ("damaged_keys", Id * 100),
        ("first_failure", c_char * 1024),
    )


def _find_library() -> str:
    if chosen := os.environ.get("UCM_LIBRARY"):
        return chosen
    for directory in ucm.__path__:  # an editable install has two
        if (library := Path(directory, "libucmkv.so")).exists():
            return str(library)
    raise ImportError("libucmkv.so is missing: install ucm-kv with pip, or set UCM_LIBRARY")


_path = _find_library()
_blocking = ctypes.CDLL(_path)
# Dropping the GIL beside a busy thread costs far more than these calls do.
_instant = ctypes.PyDLL(_path)


def _bind(library: ctypes.CDLL, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    function = library[name]
    function.restype = result
    function.argtypes = arguments
    return function


_abi = _bind(_instant, "ucm_abi", c_int, [])
if _abi() != ABI:
    raise ImportError(f"{_path} has ABI {_abi()}, not {ABI}: reinstall ucm-kv")

_Out = POINTER(c_void_p)
_START = [c_void_p, POINTER(Batch), _Out]
_REQUESTS = [POINTER(POINTER(BridgeRequest)), c_size_t]

last_error = _bind(_instant, "ucm_last_error", c_char_p, [])
setting_key = _bind(_instant, "ucm_private_setting_key", c_char_p, [c_size_t])
_parse_size = _bind(_instant, "ucm_private_parse_size", c_double, [c_char_p, c_double])
log_wants = _bind(_instant, "ucm_private_log_wants", c_bool, [c_int])
log = _bind(_blocking, "ucm_private_log", None, [c_int, c_char_p])
metric = _bind(_instant, "ucm_private_metric", c_void_p, [c_int, c_char_p, c_char_p])
metric_update = _bind(_instant, "ucm_private_metric_update", None, [c_void_p, c_double])
metric_read = _bind(_instant, "ucm_private_metric_read", None, [c_void_p, c_bool, POINTER(Reading)])
metrics_changed = _bind(_instant, "ucm_private_metrics_changed", c_size_t, [_Out, c_size_t])
metrics_limit = _bind(_instant, "ucm_private_metrics_limit", None, [c_size_t])
reading_free = _bind(_instant, "ucm_private_reading_free", None, [POINTER(Reading)])
namespace = _bind(_blocking, "ucm_namespace", c_int, [c_int, POINTER(Field), c_size_t, c_void_p])
block_ids = _bind(_blocking, "ucm_block_ids", c_int64, [POINTER(Prompt), c_void_p, c_size_t])
store_open = _bind(_blocking, "ucm_store_open", c_int, [POINTER(Setting), c_size_t, _Out])
store_close = _bind(_blocking, "ucm_store_close", None, [c_void_p])
store_tier_name = _bind(_instant, "ucm_store_tier_name", c_char_p, [c_void_p, c_size_t])
store_stats = _bind(_blocking, "ucm_store_stats", c_int, [c_void_p, POINTER(Stats)])
store_shared_blocks = _bind(
    _instant,
    "ucm_private_store_shared_blocks",
    c_size_t,
    [c_void_p, c_char_p, c_size_t, c_size_t, c_bool],
)
store_is_healthy = _bind(_instant, "ucm_private_store_is_healthy", c_bool, [c_void_p])
store_hide_transfers = _bind(_instant, "ucm_private_store_hide_transfers", None, [c_void_p])
layout_create = _bind(_instant, "ucm_layout_create", c_int, [POINTER(LayoutSpec), _Out])
layout_free = _bind(_instant, "ucm_layout_free", None, [c_void_p])
lookup = _bind(_blocking, "ucm_lookup", c_int, _START)
lookup_prefix = _bind(_blocking, "ucm_lookup_prefix", c_int, _START)
load = _bind(_blocking, "ucm_load", c_int, _START)
dump = _bind(_blocking, "ucm_dump", c_int, _START)
prefetch = _bind(_blocking, "ucm_prefetch", c_int, _START)
pin = _bind(_blocking, "ucm_pin", c_int, _START)
remove = _bind(_blocking, "ucm_remove", c_int, _START)
locate = _bind(
    _blocking, "ucm_private_locate", c_int, [*_START[:2], c_uint32, c_bool, c_bool, _Out]
)
offload = _bind(_blocking, "ucm_private_offload", c_int, _START)
flush = _bind(_blocking, "ucm_flush", c_int, [c_void_p, _Out])
task_poll = _bind(_instant, "ucm_task_poll", c_int, [c_void_p])
task_wait = _bind(_blocking, "ucm_task_wait", c_int, [c_void_p, c_int64])
task_cancel = _bind(_instant, "ucm_task_cancel", None, [c_void_p])
task_results = _bind(_instant, "ucm_task_results", c_int, [c_void_p, c_void_p, c_size_t])
task_free = _bind(_blocking, "ucm_task_free", None, [c_void_p])
bridge_create = _bind(_instant, "ucm_private_bridge_create", c_int, [*[c_char_p] * 3, _Out])
bridge_take = _bind(
    _blocking, "ucm_private_bridge_take", c_size_t, [c_void_p, c_uint32, *_REQUESTS]
)
bridge_answer = _bind(_instant, "ucm_private_bridge_answer", None, [c_void_p, *_REQUESTS])
bridge_end = _bind(_instant, "ucm_private_bridge_end", None, [c_void_p])
bridge_free = _bind(_instant, "ucm_private_bridge_free", None, [c_void_p])
s3_profile_add = _bind(_instant, "ucm_private_s3_profile_add", c_int, [c_char_p] * 4)
s3_profile_fail = _bind(_instant, "ucm_private_s3_profile_fail", None, [c_char_p] * 2)
s3_profile_set_keys = _bind(_instant, "ucm_private_s3_profile_set_keys", c_int, [c_char_p] * 4)
s3_profile_remove = _bind(_instant, "ucm_private_s3_profile_remove", None, [c_char_p])

_LAYER = [POINTER(SparseModel), POINTER(SparseBatch), c_int]
sparse_measure = _bind(_instant, "ucm_private_sparse_measure", c_int, _LAYER[:1])
sparse_observe = _bind(
    _blocking, "ucm_private_sparse_observe", None, [*_LAYER, c_void_p, c_int64, c_int64]
)
sparse_select = _bind(_blocking, "ucm_private_sparse_select", c_int, [*_LAYER, c_bool])
sparse_write_table = _bind(
    _instant, "ucm_private_sparse_write_table", None, [*_LAYER, c_void_p, c_int]
)
sparse_assign = _bind(
    _instant,
    "ucm_private_sparse_assign",
    c_int,
    [c_void_p, c_int, c_int, c_int, POINTER(SparseSlots), c_void_p],
)
rope_attend = _bind(
    _blocking,
    "ucm_private_rope_attend",
    c_int,
    [POINTER(RopeModel), POINTER(RopeBatch), c_int, c_void_p, c_void_p],
)
rope_read = _bind(
    _blocking,
    "ucm_private_rope_read",
    None,
    [POINTER(RopeModel), c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p],
)

_ASK = [c_void_p, POINTER(Question)]
_Answers = POINTER(POINTER(Answer))
_TEXT = [c_char_p, c_size_t]
answers_open = _bind(_blocking, "ucm_private_answers_open", c_int, [c_char_p, c_uint64, _Out])
answers_close = _bind(_blocking, "ucm_private_answers_close", None, [c_void_p])
answers_put = _bind(_blocking, "ucm_private_answers_put", c_int, [*_ASK, *_TEXT, *_TEXT, c_int64])
answers_exact = _bind(_blocking, "ucm_private_answers_exact", c_int, [*_ASK, _Answers])
answers_similar = _bind(
    _blocking, "ucm_private_answers_similar", c_int, [*_ASK, c_float, _Answers, POINTER(c_char_p)]
)
answers_near = _bind(_blocking, "ucm_private_answers_near", c_int, [*_ASK, c_float, _Answers])
answers_remove = _bind(
    _blocking, "ucm_private_answers_remove", c_int64, [c_void_p, c_char_p, c_char_p]
)
answers_purge = _bind(_blocking, "ucm_private_answers_purge", c_int64, [c_char_p, c_int64])
answers_erase = _bind(_blocking, "ucm_private_answers_erase", c_int64, [c_char_p, c_char_p])
answer_free = _bind(_instant, "ucm_private_answer_free", None, [POINTER(Answer)])
clauses = _bind(_instant, "ucm_private_clauses", c_int, [*_TEXT, *_TEXT])
draft = _bind(_instant, "ucm_private_draft", Draft, [*[c_void_p, c_size_t] * 2, c_size_t, c_size_t])

available_memory = _bind(_blocking, "ucm_private_available_memory", c_uint64, [])
cache_room = _bind(_blocking, "ucm_private_cache_room", c_uint64, [c_char_p])
cache_reclaim = _bind(_blocking, "ucm_private_cache_reclaim", None, [c_char_p])
cache_free = _bind(_blocking, "ucm_private_cache_free", c_int, [c_char_p, c_bool])
key_ids = _bind(_blocking, "ucm_private_key_ids", c_int, [c_char_p, POINTER(c_uint64)])
parse_seconds = _bind(_instant, "ucm_private_parse_seconds", c_double, [c_char_p])
inspection_open = _bind(
    _blocking, "ucm_private_inspection_open", c_int, [POINTER(Setting), c_size_t, _Out]
)
inspection_reach = _bind(_blocking, "ucm_private_inspection_reach", c_int, [c_void_p])
inspection_tier = _bind(
    _instant, "ucm_private_inspection_tier", POINTER(TierInfo), [c_void_p, c_size_t]
)
inspection_begin = _bind(
    _blocking,
    "ucm_private_inspection_begin",
    c_int,
    [c_void_p, c_size_t, POINTER(ScanOptions), POINTER(ScanResult)],
)
inspection_step = _bind(_blocking, "ucm_private_inspection_step", None, [c_void_p, c_uint32])
inspection_erase = _bind(
    _blocking, "ucm_private_inspection_erase", c_int, [c_void_p, c_size_t, c_bool]
)
inspection_check_valkey = _bind(_blocking, "ucm_private_inspection_check_valkey", c_int, [c_void_p])
inspection_get = _bind(
    _blocking, "ucm_private_inspection_get", c_int, [c_void_p, c_size_t, c_char_p, *_TEXT]
)
inspection_put = _bind(
    _blocking, "ucm_private_inspection_put", c_int, [c_void_p, c_size_t, c_char_p, *_TEXT]
)
inspection_resize = _bind(
    _blocking, "ucm_private_inspection_resize", c_int, [c_void_p, c_size_t, c_uint64]
)
refresh_if_shared = _bind(_blocking, "ucm_private_refresh_if_shared", c_bool, [c_char_p, c_char_p])
inspection_close = _bind(_blocking, "ucm_private_inspection_close", None, [c_void_p])


def check(result: int) -> int:
    if result < 0:
        kind = BadInputError if result == -errno.EINVAL else StoreError
        raise kind(last_error().decode(errors="replace"))
    return result


def parse_size(text: str, bare_unit: int) -> float:
    return -1 if "\0" in text else float(_parse_size(text.encode(errors="replace"), bare_unit))


def as_id(value: bytes) -> ctypes.Array[c_uint8]:
    if not isinstance(value, bytes) or len(value) != ID_BYTES:
        raise BadInputError(f"an id is {ID_BYTES} bytes, not {value!r:.60}")
    return Id.from_buffer_copy(value)


def has_cuda_gpu() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False
