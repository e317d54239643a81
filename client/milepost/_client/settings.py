"""The client's settings: arguments first, then MILEPOST_* variables, then the user's config folder."""

import contextlib
import json
import math
import os
import re
import tempfile
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from milepost.errors import AuthError, InvalidRequest
from milepost_core.engine.buffers import DEFAULT_BUDGET_BYTES, SMALLEST_BUDGET_BYTES

DEFAULT_URL = "http://127.0.0.1:8470"
# Stands for a folder in the home of an account that has none. Nothing can be read or made there.
NO_HOME = Path(os.devnull) / "no-home-folder"

_USER_FILE = "config.toml"
_LOCAL_SERVER_FILE = "local-server.json"


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str = field(repr=False)
    # The service that this account started on this machine, which no proxy could reach.
    is_local: bool = False


def endpoint(url: str | None = None, token: str | None = None) -> Endpoint:
    url, token = url or os.environ.get("MILEPOST_URL"), token or os.environ.get("MILEPOST_TOKEN")
    # With both given, a broken file must not stand in the way, least of all of the login that replaces it.
    user, local = ({}, {}) if url and token else (_read(_USER_FILE), _read(_LOCAL_SERVER_FILE))
    chosen = url or user.get("url")
    if user and not chosen:  # the local service would be a guess, and a resume there a fresh start
        raise InvalidRequest(f'{_config_dir() / _USER_FILE} has no line url = "..."; run `milepost login`')
    url = _clean_url(chosen or local.get("url") or DEFAULT_URL)
    # A saved token goes only to the service that it was saved for.
    saved = (found.get("token") for found in (user, local) if _same_service(found.get("url"), url))
    token = token or next(filter(None, saved), None)
    if not token:
        raise AuthError(
            f"there is no token for {url}: set MILEPOST_URL and MILEPOST_TOKEN, "
            "or start a service on this machine with `milepost serve`"
        )
    if not isinstance(token, str) or not re.fullmatch("[!-~]+", token.strip()):
        raise AuthError("the token must be printable ASCII with no spaces; check how it was copied")
    return Endpoint(url, token.strip(), is_local=not chosen)


def remember_local_server(url: str, token: str) -> None:
    _write_secret(_LOCAL_SERVER_FILE, json.dumps({"url": url, "token": token}))


def remember_login(login: Endpoint) -> Path:
    try:
        return _write_secret(
            _USER_FILE, f"url = {json.dumps(login.url)}\ntoken = {json.dumps(login.token)}\n"
        )
    except OSError as error:
        raise InvalidRequest(f"cannot write to {_config_dir()}: {error.strerror}") from error


def is_offline() -> bool:
    text = os.environ.get("MILEPOST_MODE", "")
    if (mode := text.strip().lower()) not in ("", "online", "offline"):
        raise InvalidRequest(f"MILEPOST_MODE must be 'offline' or 'online', not {text!r}")
    return mode == "offline"


def cache_dir() -> Path:
    return _folder("MILEPOST_CACHE_DIR", platformdirs.user_cache_path)


def cache_bytes() -> int:
    return parse_size(os.environ.get("MILEPOST_CACHE_BYTES") or "20GiB", "MILEPOST_CACHE_BYTES")


def buffer_bytes() -> int:
    name = "MILEPOST_BUFFER_BYTES"
    text = os.environ.get(name) or str(DEFAULT_BUDGET_BYTES)
    if (size := parse_size(text, name)) < SMALLEST_BUDGET_BYTES:
        raise InvalidRequest(f"{name} must be at least {SMALLEST_BUDGET_BYTES // 10**6}MB, not {text!r}")
    return size


def parse_size(text: str, what: str) -> int:
    if not (match := re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?) ?(?:([KMGTP])(i)?)?B?\s*", text, re.I | re.A)):
        raise InvalidRequest(f"{what} must be a size such as 5000000 or 20GiB, not {text!r}")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGTP".index((unit or " ").upper()))


def retry_secs() -> float:
    text = os.environ.get("MILEPOST_RETRY_SECS") or "60"
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise InvalidRequest(f"MILEPOST_RETRY_SECS must be a number of seconds, not {text!r}")


def _config_dir() -> Path:
    return _folder("MILEPOST_CONFIG_DIR", platformdirs.user_config_path)


def _folder(variable: str, default: Callable[[str], Path]) -> Path:
    try:
        return Path(os.environ.get(variable) or default("milepost")).expanduser().absolute()
    except RuntimeError:
        return NO_HOME


def _write_secret(name: str, text: str) -> Path:
    folder = _config_dir()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:  # mode 0600
        draft.write(text)
    return Path(draft.name).replace(folder / name)


def _read(name: str) -> dict[str, Any]:
    path = _config_dir() / name
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return dict(tomllib.loads(text) if path.suffix == ".toml" else json.loads(text))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise InvalidRequest(f"cannot read {path}: {error}") from error


def _clean_url(url: object) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(str(url).strip())
        has_extras = parts.username is not None or parts.query
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not has_extras:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    shown = re.sub("//.*@", "//...@", str(url))
    raise InvalidRequest(f"the service's URL must be of the form {DEFAULT_URL}, not {shown!r}")


def _same_service(saved: object, url: str) -> bool:
    return (
        bool(saved)
        and len({u.replace("://localhost:", "://127.0.0.1:") for u in (_clean_url(saved), url)}) == 1
    )
