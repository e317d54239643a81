"""Whether a host is to be reached without the machine's HTTP proxy."""

import contextlib
import ipaddress
import urllib.request
from urllib.parse import urlsplit


def is_exempt(host: str) -> bool:
    """`host` may have a port. Python matches the names in NO_PROXY, but not its ranges such as 10.0.0.0/8."""
    for entry in urllib.request.getproxies().get("no", "").replace(",", " ").split():
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(urlsplit(f"//{host}").hostname or "") in ipaddress.ip_network(
                entry, False
            ):
                return True
    return bool(urllib.request.proxy_bypass(host))
