"""Paths and URLs as text: their names, and what may be shown of them."""

import os
import re
import reprlib
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, quote, unquote

PathName: TypeAlias = str | os.PathLike[str]

WEB = ("http://", "https://")
_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
_WEB_QUERY = re.compile(r"(https?://[^?]*)\?.*", re.DOTALL)
_LOGIN = re.compile(r"(?<=://)[^/:]*:[^/]*@|(?<=http://)[^/]*@|(?<=https://)[^/]*@")
_HARMLESS = {"download", "dl", "raw", "alt", "format", "version", "versionId", "generation", "ref", "rev", "v"}
# The parameters by which S3, CloudFront, Google Cloud and Azure sign an address.
_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|.*access.*id|sig(nature)?|expires|policy|key-pair-id|.*token|s[etvprs]|spr|srt|sip|sk\w+",
    re.IGNORECASE,
)


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def common_start(paths: list[str]) -> tuple[str, str]:
    """The folder that holds all the paths, with its slash, and what their names below it start with."""
    folder, slash, prefix = os.path.commonprefix(paths).rpartition("/")  # noqa: RUF071
    return folder + slash, prefix


def links(url: str) -> list[str]:
    """The parts of a chain such as `zip://member::s3://archive`. A web address can only be the last."""
    start = web.start(1) if (web := re.search(r"(?:^|::)(https?://)", url)) else len(url)
    *chain, last = url[:start].split("::")
    return [*chain, last + url[start:]]


def quoted(url: str) -> str:
    """A web address with only that escaped which cannot be sent as it is, such as a space."""
    if not url.startswith(WEB):
        return url
    host, rest = re.split(r"(?=[/?])|$", url.partition("://")[2], maxsplit=1)
    rest = quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", rest), safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape")
    return f"{url.partition('://')[0]}://{host if host.isascii() else host.encode('idna').decode()}{rest}"


def path_text(name: str, value: Any) -> str:
    """Check one path or URL, without looking for it."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path or a URL, but got {reprlib.repr(value)}")
    path = str(os.fsdecode(value))
    if not path or "\0" in path:
        raise ValueError(f"{name} must be a path or a URL, but got {reprlib.repr(value)}")
    return os.path.expanduser(path)


def shown(path: str) -> str:
    """A path for messages: without a web address's query, or any URL's password, which may be secrets."""
    return _LOGIN.sub("", _WEB_QUERY.sub(r"\1", path)) if is_url(path) else path


def holds_secret(path: str) -> bool:
    """Whether a URL has a password, or a query that is not known to be harmless."""
    if not is_url(path) or shown(path) == path:
        return False
    address, _, query = path.partition("?")
    return shown(address) != address or not _HARMLESS.issuperset(dict(parse_qsl(query, keep_blank_values=True)))


def unsigned(url: str) -> str:
    """The URL without what signs it, so that it names the same file however often it is signed anew."""
    pairs = url.partition("?")[2].split("&") if shown(url) != url else []
    return shown(url) + "".join(f"&{pair}" for pair in pairs if pair and not _SIGNING.fullmatch(pair.partition("=")[0]))


def scrubbed(text: str, url: str) -> str:
    """A client's message about `url`, without the query or password of that or any other URL in it."""
    text = text.replace(url, shown(url))
    if query := _WEB_QUERY.search(url) and url.partition("?")[2]:
        text = text.replace(f"?{query}", "")
    return re.sub(r"""\w+://[^\s'"]+""", lambda found: shown(found[0]), text)


def base_name(path: str) -> str:
    """The name without the folder, which is the same wherever the file is copied to."""
    if "::" in path and is_url(path):  # In a chain such as zip://member::s3://archive, the first URL is the file.
        path = next(link for link in links(path) if "://" in link)
    if path.startswith(WEB):
        return unquote(path.partition("?")[0].rpartition("/")[2])
    return path.rpartition("/")[2]
