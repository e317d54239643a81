"""Signed URLs that the service answers itself."""

import hmac
import math
import time
from urllib.parse import urlencode

from milepost_core.protocol.errors import AuthError


class OwnUrls:
    def __init__(self, signing_key: str) -> None:
        self._key = signing_key.encode()

    def sign(self, route: str, action: str, key: str, ttl_secs: int, **terms: object) -> str:
        """The URL is relative, so that it holds behind any proxy or path prefix."""
        expires = math.ceil(time.time() + ttl_secs)
        signature = self._signature(action, key, expires, *terms.values())
        return f"{route}/{key}?{urlencode({'expires': expires, **terms, 'signature': signature})}"

    def verify(self, signature: str, action: str, key: str, expires: int, *terms: object) -> None:
        if not hmac.compare_digest(
            signature.encode(), self._signature(action, key, expires, *terms).encode()
        ):
            raise AuthError("the URL's signature is wrong", "forbidden")
        if expires < time.time():
            raise AuthError("the URL has expired", "forbidden")

    def _signature(self, *terms: object) -> str:
        return hmac.digest(self._key, repr(terms).encode(), "sha256").hex()
