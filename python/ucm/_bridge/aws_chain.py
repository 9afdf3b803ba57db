"""Credentials from AWS's standard chain, which botocore finds and refreshes."""

import logging
import os
import random
import threading
import time
from contextvars import ContextVar
from typing import Any, NamedTuple

from botocore import exceptions
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.session import Session

from ucm._errors import BadInputError, StoreError
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)

# Near their expiry, each time that botocore is asked for keys may cost a request.
REFRESH_SECONDS = 10.0
_SERVICE_CONFIG = Config(connect_timeout=5, read_timeout=10, retries={"total_max_attempts": 2})
_METADATA_ATTEMPTS = 3
_HOW_TO_SEE = "To see why, run `aws sts get-caller-identity` in the same environment"
_PASSING_CODES = ("IDPCommunicationError", "Throttling", "RequestLimitExceeded")
_WRONG_CONFIG = (
    exceptions.ProfileNotFound,
    exceptions.PartialCredentialsError,
    exceptions.InvalidConfigError,
    exceptions.ConfigParseError,
    exceptions.InfiniteLoopConfigError,
    exceptions.MissingDependencyException,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
    FileNotFoundError,
    PermissionError,
)

_is_fetching = ContextVar("is_fetching", default=False)


class Keys(NamedTuple):
    id: str
    secret: str
    token: str


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _version(path: str) -> tuple[int, ...]:
    try:
        file = os.stat(path)
    except OSError:
        return ()
    return (file.st_ino, file.st_size, file.st_ctime_ns) if os.path.isfile(path) else ()


def _is_for_others(record: logging.LogRecord) -> bool:
    if not _is_fetching.get():
        return True
    if record.levelno >= logging.WARNING:  # the only sign of a renewal that it will try again
        warn_limited(logger, "botocore had trouble fetching S3's credentials. %s", _HOW_TO_SEE)
    return False


def _filter_logs() -> None:
    """botocore logs tokens and whole replies, also in warnings. Its other users keep their logs."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("botocore", "urllib3")):
            logging.getLogger(name).addFilter(_is_for_others)


def _have_expired(credentials: Any) -> bool:
    return isinstance(credentials, RefreshableCredentials) and credentials.refresh_needed(0)


def _explained(error: Exception) -> StoreError:
    """The text of other errors can quote a service's reply or a command's output, and so a key."""
    start = "S3 has no fresh credentials"
    if isinstance(error, StoreError):
        return error
    if isinstance(error, _WRONG_CONFIG):
        return BadInputError(f"{start} ({error}): correct the AWS profile or variables")
    if isinstance(error, exceptions.ClientError):
        code = error.response.get("Error", {}).get("Code", "")
        answer = f"{start}: {error.operation_name} was answered with {code!r:.64}"
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status >= 500 or status == 429 or code in _PASSING_CODES:
            return StoreError(answer)
        if code.startswith("ExpiredToken"):
            return BadInputError(f"{answer}: the token that it was given has expired. Renew it")
        return BadInputError(f"{answer}: check the role's name and its trust policy")
    source = getattr(error, "kwargs", {}).get("provider", "their source")
    return StoreError(f"{start}: {source} failed ({type(error).__name__}). {_HOW_TO_SEE}")


class Chain:
    """For the environment as it is now. Any thread may call."""

    def __init__(self) -> None:
        self.last_keys: Keys | None = None
        self._profile = _variable("AWS_PROFILE") or None
        paths = {
            "config_file": _variable("AWS_CONFIG_FILE") or "~/.aws/config",
            "credentials_file": _variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials",
        }
        self._paths = {key: os.path.expanduser(path) for key, path in paths.items()}
        self._lock = threading.Lock()
        self._versions: list[tuple[int, ...]] = []
        self._credentials: Any = None
        self._source_count: int | None = None
        self._outcome: Keys | StoreError = StoreError()
        self._due = 0.0

    def settings(self) -> list[str]:
        """The profile's region, endpoint and CA bundle."""
        try:
            profiles = self._session().full_config["profiles"]
        except exceptions.ConfigParseError as error:
            raise BadInputError(f"botocore cannot parse {error.kwargs['path']}") from None
        profile = profiles.get(self._profile or "default", {})
        return [str(profile.get(key, "")) for key in ("region", "endpoint_url", "ca_bundle")]

    def keys(self) -> Keys:
        """It may block. A BadInputError says that waiting will not help."""
        with self._lock:
            versions = list(map(_version, self._paths.values()))
            if versions != self._versions:
                self._versions, self._credentials, self._due = versions, None, 0.0
            if time.monotonic() >= self._due:
                self._refresh()
            if isinstance(self._outcome, StoreError):
                raise self._outcome.with_traceback(None)
            return self._outcome

    def _refresh(self) -> None:
        _filter_logs()
        mark = _is_fetching.set(True)
        try:
            self._credentials = self._credentials or self._find()
            keys = self._credentials.get_frozen_credentials()
            self.last_keys = Keys(keys.access_key, keys.secret_key, str(keys.token or ""))
            self._outcome = self.last_keys
            if _have_expired(self._credentials):
                raise StoreError(
                    "S3 has no fresh credentials: the session token has expired, and its source "
                    f"gives no new one. {_HOW_TO_SEE}"
                )
        except Exception as error:
            self._outcome = _explained(error)
        finally:
            _is_fetching.reset(mark)
        # Jittered, so that hosts that were refused together do not come back together.
        self._due = time.monotonic() + REFRESH_SECONDS * random.uniform(0.5, 1)

    def _find(self) -> Any:
        resolver = self._session().get_component("credential_provider")
        resolver.remove("env")  # the C library reads those variables
        # A file that is being rewritten must not turn the store over to the host's own role.
        for index, source in enumerate(resolver.providers[: self._source_count]):
            if credentials := source.load():
                self._source_count = index + 1
                return credentials
        raise BadInputError(
            "S3 has no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, give both in "
            f"the profile [{self._profile or 'default'}] of {self._paths['credentials_file']}, or "
            "give the pod or the host a role. No web identity, container endpoint or instance "
            "metadata offered one"
        )

    def _session(self) -> Session:
        """botocore ignores AWS_REGION, and takes a blank variable for a value."""
        # Each has a key of the profile, a variable, a default and a conversion.
        attempts = "metadata_service_num_attempts"
        session = Session(
            {
                "profile": (None, None, self._profile, None),
                "region": ("region", None, None, None),
                "ca_bundle": ("ca_bundle", None, None, None),
                attempts: (attempts, f"AWS_{attempts.upper()}", _METADATA_ATTEMPTS, int),
                **{key: (None, None, path, None) for key, path in self._paths.items()},
            }
        )
        if region := _variable("AWS_REGION") or _variable("AWS_DEFAULT_REGION"):
            session.set_config_variable("region", region)
        if bundle := _variable("AWS_CA_BUNDLE"):
            session.set_config_variable("ca_bundle", bundle)
        session.set_default_client_config(_SERVICE_CONFIG)
        return session
