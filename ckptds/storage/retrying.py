"""Which failures of a request are worth another try, and how the others are reported."""

import errno
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ckptds.common.extras import require_extra
from ckptds.common.messages import log
from ckptds.storage.urls import scrubbed, shown

T = TypeVar("T")

FIRST_WAIT = 0.1
"""Seconds before the first retry. Each wait is up to twice the one before, and random within its upper half."""
LONGEST_WAIT = 30.0

# By name, since each client has classes of its own, and most clients are not installed.
_TRANSIENT = {
    *("TimeoutError", "ConnectionError", "IncompleteRead", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError"),  # aiohttp
    *("HTTPClientError", "ResponseParserError", "CredentialRetrievalError"),  # botocore
    *("Timeout", "ChunkedEncodingError", "TransportError"),  # requests, httpx
    *("ServiceRequestError", "ServiceResponseError"),  # Azure
}


class RequestError(OSError):
    """A failure that has been put into words already, so it is neither retried nor reworded."""


class TransientError(OSError):
    """A request has failed as often as it may be tried, in a way that may pass."""


def retried(request: Callable[[], T], verb: str, url: str, retries: int) -> T:
    """The result of `request()`, which is tried again after each transient failure, up to `retries` times.

    What it raises is an `OSError` that says "cannot {verb} {url}" and why. That is a `FileNotFoundError` only if the
    store said that there is no such file. The client's own exception is not chained, since it may show a signature.
    """
    try:
        try:
            return request()  # Most succeed, and are spared the cost of setting up retries.
        except Exception as error:
            if not retries or not _is_transient(error):
                raise
            first = error
        return _again(first, request, verb, url, retries)
    except (RequestError, TransientError, MemoryError, ImportError):
        raise
    except Exception as error:  # Each client has its own classes, and few of them are OSErrors.
        failure = _failure(error, verb, url, retries)
    raise failure


def _again(first: Exception, request: Callable[[], T], verb: str, url: str, retries: int) -> T:
    tenacity = require_extra("tenacity", "files", f"reading {shown(url)}")
    failed = [first]

    def attempt() -> T:
        if failed:
            raise failed.pop()
        return request()

    def report(state: Any) -> None:
        reason, wait = _reason(state.outcome.exception(), url), state.next_action.sleep
        number = state.attempt_number
        log.warning("cannot %s %s: %s. Retry %d of %d in %.1f s.", verb, shown(url), reason, number, retries, wait)

    half = {"multiplier": FIRST_WAIT / 2, "max": LONGEST_WAIT / 2}
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=tenacity.wait_exponential(**half) + tenacity.wait_random_exponential(**half),
        before_sleep=report,
        reraise=True,
    )
    result: T = retrying(attempt)
    return result


def _failure(error: Exception, verb: str, url: str, retries: int) -> OSError:
    text, status = f"cannot {verb} {shown(url)}: {_reason(error, url)}", status_of(error)
    if _is_transient(error):
        return TransientError(f"{text}, after {retries} retries. Try again later, or raise retries=.")
    if status in (404, 410) or (status is None and all(isinstance(e, FileNotFoundError) for e in _causes(error))):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown(url))
    if status in (401, 403) or isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return PermissionError(f"{text}. Check the credentials, which storage_options= can give.")
    return FileExistsError(text) if isinstance(error, FileExistsError) else OSError(text)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """fsspec wraps what a client raised. Its web client reports any failure as a missing file."""
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an exception, wherever its client keeps that."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        places = [getattr(cause, name, None) for name in ("status", "status_code")]
        places += [getattr(response, "status_code", None), vars(cause).get("code")]
        if isinstance(response, dict):
            places.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        if status := next((each for each in places if isinstance(each, int) and 300 <= each < 600), None):
            return status
    return None


def _is_transient(error: BaseException) -> bool:
    causes = list(_causes(error))
    if not isinstance(error, Exception) or any(map(_is_lasting, causes)):
        return False
    if any(kind.__name__ in _TRANSIENT for cause in causes for kind in type(cause).__mro__):
        return True
    status = status_of(error) or 0
    if status == 400:  # How S3 reports a stalled upload.
        return any("(RequestTimeout)" in str(cause) for cause in causes)
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


def _is_lasting(error: BaseException) -> bool:
    unknown_host = isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME
    return unknown_host or isinstance(error, RequestError) or type(error).__name__ == "SSLCertVerificationError"


def _reason(error: BaseException, url: str) -> str:
    *_, root = _causes(error)
    if isinstance(error, FileNotFoundError):
        error = root
    if status := status_of(error):
        detail = error.message if hasattr(error, "request_info") and hasattr(error, "message") else error
        return scrubbed(f"HTTP {status} ({detail})", url)
    return scrubbed(f"{type(error).__name__}: {error}".removesuffix(": "), url)
