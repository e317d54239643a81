"""Calls a webhook, with a signature as Standard Webhooks specifies."""

import base64
import contextlib
import hmac
import logging
import socket
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Collection, Iterator
from typing import Any

import urllib3
from urllib3.util import Url, parse_url

from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.proxies import is_exempt

_CONNECT_SECS, _ANSWER_SECS = 5, 10

# Its warning of a malformed header quotes the URL, which is a secret.
logging.getLogger("urllib3.connection").setLevel(logging.ERROR)


def allowed(url: str, hosts: Collection[str]) -> Url:
    """The URL as the sender reads it, if the operator has listed its host."""
    try:
        parts = parse_url(url)
    except urllib3.exceptions.LocationParseError:
        parts = Url()
    if parts.scheme not in ("http", "https") or not parts.host or parts.auth is not None or "\\" in url:
        raise InvalidRequest(
            "a webhook's URL must be http://HOST/PATH or https://HOST/PATH, with no user name"
        )
    port = parts.port or urllib3.connection.port_by_scheme[parts.scheme]
    if not {parts.host, f"{parts.host}:{port}"} & set(hosts):
        raise InvalidRequest(
            f"the service may not call {parts.netloc}; its operator can add that to MILEPOST_WEBHOOK_HOSTS",
            "host_not_allowed",
        )
    return parts


def send(hook: Any, delivery: Any, hosts: Collection[str]) -> str | None:
    """Why it did not arrive, if it did not. It follows no redirect, and never reads the answer's body."""
    now, key = str(int(time.time())), base64.b64decode(hook.secret.removeprefix("whsec_"))
    signature = hmac.digest(key, f"{delivery.uid}.{now}.".encode() + delivery.body, "sha256")
    headers = {
        "Content-Type": "application/json",
        "webhook-id": delivery.uid,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    try:
        url = allowed(hook.url, hosts)
        with _pool(url) as pool, _deadline(pool.connection_from_url(url.url)):
            options: dict[str, Any] = {"retries": False, "redirect": False, "preload_content": False}
            timeout = urllib3.Timeout(connect=_CONNECT_SECS, read=_ANSWER_SECS)
            answer = pool.urlopen(
                "POST", url.url, body=delivery.body, headers=headers, timeout=timeout, **options
            )
            answer.close()
    except InvalidRequest as refusal:
        return str(refusal)
    except (urllib3.exceptions.HTTPError, OSError) as error:
        # Its own text may hold the URL, which is a secret.
        return f"no answer from {url.netloc} ({type(error.__cause__ or error).__name__})"
    if 200 <= answer.status < 300:
        return None
    return f"{url.netloc} answered {answer.status}" + ", and a redirect is not followed" * (
        answer.status // 100 == 3
    )


@contextlib.contextmanager
def _deadline(pool: Any) -> Iterator[None]:
    """A timeout covers only one read, so a receiver that sends a byte at a time has to be cut off."""
    connect, timers = pool.ConnectionCls, []

    def cut(connection: Any) -> None:
        with contextlib.suppress(OSError):
            if sock := connection.sock:
                sock.shutdown(socket.SHUT_RDWR)

    def connect_for_a_while(**options: Any) -> Any:
        connection = connect(**options)
        timers.append(threading.Timer(_CONNECT_SECS + _ANSWER_SECS, cut, [connection]))
        timers[-1].start()
        return connection

    pool.ConnectionCls = connect_for_a_while
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()


def _pool(url: Url) -> urllib3.PoolManager:
    if is_exempt(str(url.netloc)) or not (proxy := urllib.request.getproxies().get(str(url.scheme))):
        return urllib3.PoolManager()
    login = parse_url(proxy).auth
    return urllib3.ProxyManager(
        proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=login and urllib.parse.unquote(login))
    )
