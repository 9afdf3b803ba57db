"""What a store holds, without opening it (src/python_abi.h has the contracts)."""

import ctypes
import enum
import itertools
import os
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from ucm import _native
from ucm._background import in_background
from ucm._bridge.bridge import start_bridges
from ucm._bridge.settings import CHECK_ONLY_KEY, MOONCAKE_KEYS
from ucm._core import Settings

FORMAT_DIRECTORY = "ucm-v1"
_UNKNOWN_BUDGET = 2**64 - 1
ANY_AGE = 2**63 - 1
_THREADS = 8


class Medium(enum.IntEnum):
    POOL = 0
    DIRECTORY = 1
    BUCKET = 2
    VALKEY = 3
    OTHER = 4


class State(enum.IntEnum):
    UNLISTED = 0
    ABSENT = 1
    FAILED = 2
    PRESENT = 3
    LEFT_OVER = 4


class Origin(enum.IntEnum):
    UNRECORDED = 0
    DEFAULT = 1
    SETTING = 2
    RESIZE = 3


@dataclass(frozen=True)
class TierInfo:
    index: int
    name: str
    paths: list[str]
    medium: Medium
    state: State
    steps: int
    budget: int | None  # 0 is unlimited
    failure: str
    origin: int  # of a directory's budget: an Origin, unless a newer UCM recorded it
    daily_writes: int  # to a directory, at the last hour's rate
    daily_write_budget: int  # 0 is unlimited

    @property
    def is_there(self) -> bool:
        return self.state >= State.PRESENT

    @property
    def location(self) -> str:
        if self.medium is Medium.POOL:
            return self.paths[-1]
        if self.medium is Medium.VALKEY:  # its other path is the prefix
            return self.paths[0]
        # A bucket's address is refused for an @, which may follow a secret.
        is_secret = self.medium is Medium.BUCKET and any("@" in path for path in self.paths)
        return "" if is_secret else ":".join(self.paths)

    def path_of(self, key: bytes) -> str:
        """A record's path, its object's address, or in a pool or Valkey its key."""
        name = key.hex()
        if self.medium is Medium.POOL:
            return name
        if self.medium is Medium.VALKEY:
            return f"{self.paths[1]}:v1:{name}"
        parent = self.paths[int(name[:3], 16) % len(self.paths)]
        return os.path.join(parent, FORMAT_DIRECTORY, name[:3], name)


@dataclass(frozen=True)
class ScanOptions:
    namespaces: Collection[bytes] | None = None  # None: any
    used_before_ns: int = ANY_AGE
    verifies: bool = False
    removes: bool = False
    only_damaged: bool = False
    # By tag, the time before which its records were created or last used. Empty: any tenant's.
    tenants: Mapping[bytes, int] = field(default_factory=dict)
    created_before_ns: int = ANY_AGE
    only_format_1: bool = False
    removes_below: bool = False

    @property
    def needs_labels(self) -> bool:
        """A record of a newer format then cannot be judged."""
        return self.namespaces is not None or bool(self.tenants)


@dataclass(frozen=True)
class TenantTotals:
    tag: bytes
    records: int
    bytes: int


@dataclass(frozen=True)
class NamespaceTotals:
    namespace: bytes
    records: int
    blocks: int
    bytes: int
    oldest_ns: int
    newest_ns: int


@dataclass(frozen=True)
class ScanResult:
    namespaces: list[NamespaceTotals]
    damaged: int
    damaged_bytes: int
    damaged_keys: list[bytes]  # the first hundred
    failures: int
    first_failure: str
    newer: int = 0  # records of a newer format
    format_1: int = 0  # records of that format, taken or not
    tenants: list[TenantTotals] = field(default_factory=list)  # the largest first

    @property
    def records(self) -> int:
        return self.damaged + self.newer + sum(totals.records for totals in self.namespaces)

    @property
    def size(self) -> int:
        return self.damaged_bytes + sum(totals.bytes for totals in self.namespaces)


def _scan_result(found: _native.ScanResult) -> ScanResult:
    namespaces = [
        NamespaceTotals(
            bytes(at.name_space), at.records, at.blocks, at.bytes, at.oldest_ns, at.newest_ns
        )
        for at in found.namespaces[: found.namespace_count]
    ]
    tenants = [
        TenantTotals(bytes(at.tenant), at.records, at.bytes)
        for at in found.tenants[: found.tenant_count]
    ]
    return ScanResult(
        sorted(namespaces, key=lambda totals: (-totals.bytes, totals.namespace)),
        found.damaged,
        found.damaged_bytes,
        sorted(map(bytes, found.damaged_keys[: found.damaged])),
        found.failures,
        os.fsdecode(found.first_failure),
        found.newer,
        found.format_1,
        sorted(tenants, key=lambda totals: -totals.bytes),
    )


class Inspection:
    def __init__(
        self, settings: Settings, *, bridged: bool = True, threads: int = _THREADS
    ) -> None:
        """Only one that is `bridged` can `reach`."""
        self._threads = threads
        self._handle = ctypes.c_void_p()
        self._running: list[Future[object]] | None = []  # None while threads are being started
        with ExitStack() as cleanup:
            if bridged:
                native = start_bridges([*settings, (CHECK_ONLY_KEY, "true")], cleanup)
            else:
                native = [each for each in settings if each[0] not in MOONCAKE_KEYS]
            entries = [_native.Setting(key.encode(), os.fsencode(value)) for key, value in native]
            self._settings = (_native.Setting * len(entries))(*entries)
            _native.check(_native.inspection_open(self._settings, len(entries), self._handle))
            cleanup.callback(_native.inspection_close, self._handle)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        """Leaves all as it is for a thread that hangs in a mount."""
        if self._running is not None and all(wait([each], 1).done for each in self._running):
            self._cleanup.close()

    def tiers(self) -> list[TierInfo]:
        pointers = (_native.inspection_tier(self._handle, index) for index in itertools.count())
        return [
            TierInfo(
                index,
                tier.name.decode(),
                [os.fsdecode(path) for path in tier.paths[: tier.path_count]],
                Medium(tier.medium),
                State(tier.state),
                tier.steps,
                None if tier.budget == _UNKNOWN_BUDGET else tier.budget,
                os.fsdecode(tier.failure),
                tier.origin,
                tier.daily_writes,
                tier.daily_write_budget,
            )
            for index, tier in enumerate(at.contents for at in itertools.takewhile(bool, pointers))
        ]

    def reach(self, seconds: float | None) -> None:
        """Raises TimeoutError if a mount still hangs after that long."""
        self._run(lambda: _native.check(_native.inspection_reach(self._handle)), seconds=seconds)

    def resize(self, tier: TierInfo, size: int) -> None:
        self._run(lambda: _native.check(_native.inspection_resize(self._handle, tier.index, size)))

    def erase(self, tier: TierInfo, *, drops_unfinished: bool) -> None:
        arguments = (self._handle, tier.index, drops_unfinished)
        self._run(lambda: _native.check(_native.inspection_erase(*arguments)))

    def check_valkey(self) -> None:
        _native.check(_native.inspection_check_valkey(self._handle))

    def get_object(self, tier: TierInfo, name: str, max_bytes: int) -> bytes:
        """From S3 or Valkey. Empty if it is absent."""
        room = ctypes.create_string_buffer(max_bytes)
        size = _native.inspection_get(self._handle, tier.index, name.encode(), room, max_bytes)
        return ctypes.string_at(room, _native.check(size))

    def put_object(self, tier: TierInfo, name: str, content: bytes) -> None:
        _native.check(
            _native.inspection_put(self._handle, tier.index, name.encode(), content, len(content))
        )

    def scan(
        self, tier: TierInfo, options: ScanOptions, advance: Callable[[], None] = lambda: None
    ) -> ScanResult:
        """Calls `advance` after each of the tier's steps."""
        self._begin(tier, options)
        steps, interrupted = iter(range(tier.steps)), threading.Event()

        def take_steps() -> None:
            for step in steps:
                if interrupted.is_set():
                    return
                _native.inspection_step(self._handle, step)
                advance()

        try:
            self._run(take_steps, self._threads)
        finally:
            interrupted.set()
        return _scan_result(self._found)

    def sample(self, tier: TierInfo, records: int) -> tuple[ScanResult, float]:
        """Ends once it has met that many, on this thread. Also gives the share that it covered."""
        self._begin(tier, ScanOptions())
        for step in range(tier.steps):
            _native.inspection_step(self._handle, step)
            if (found := _scan_result(self._found)).records >= records:
                return found, (step + 1) / tier.steps
        return _scan_result(self._found), 1

    def _begin(self, tier: TierInfo, options: ScanOptions) -> None:
        namespaces = options.namespaces or ()
        tenants = [
            _native.TenantChoice(_native.as_id(tag), before)
            for tag, before in sorted(options.tenants.items())
        ]
        self._scan_options = _native.ScanOptions(
            namespaces=b"".join(namespaces),
            namespace_count=len(namespaces),
            tenants=(_native.TenantChoice * len(tenants))(*tenants),
            tenant_count=len(tenants),
            used_before_ns=options.used_before_ns,
            created_before_ns=options.created_before_ns,
            only_format_1=options.only_format_1,
            removes_below=options.removes_below,
            by_namespace=options.namespaces is not None,
            verifies=options.verifies,
            only_damaged=options.only_damaged,
            removes=options.removes,
        )
        self._found = _native.ScanResult()
        _native.check(
            _native.inspection_begin(self._handle, tier.index, self._scan_options, self._found)
        )

    def _run(
        self, work: Callable[[], object], threads: int = 1, seconds: float | None = None
    ) -> None:
        """The calling thread only waits, so that Ctrl-C ends even a call that hangs."""
        self._running = None
        self._running = [in_background(work) for _ in range(threads)]
        for each in self._running:
            each.result(seconds)


def tiers_of(settings: Settings) -> list[TierInfo]:
    """By the settings alone: it touches no file of the store."""
    with closing(Inspection(settings, bridged=False)) as inspection:
        return inspection.tiers()
