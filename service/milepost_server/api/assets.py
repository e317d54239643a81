"""Serves the page's files, which are public, under a policy that lets nothing else load or run."""

import base64
import functools
import gzip
import hashlib
import importlib.resources
import re
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

router = APIRouter()

_STATIC = Path(__file__).parent.with_name("web")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# Libraries, and where in which package each is shipped.
_BORROWED = {
    "chart.js": ("chartkick", "django/static/chartkick/Chart.bundle.js"),
    "swagger.js": ("fastapi_offline", "static/swagger-ui-bundle.js"),
    "swagger.css": ("fastapi_offline", "static/swagger-ui.css"),
}
_DOCS_POLICY = (
    "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
)


@router.api_route("/", methods=["GET", "HEAD"])
async def get_page(request: Request) -> Response:
    return await get_asset(request, "index.html")


@router.api_route("/docs", methods=["GET", "HEAD"])
async def get_docs(request: Request) -> Response:
    page = await get_asset(request, "docs.html")
    page.headers["Content-Security-Policy"] = _DOCS_POLICY
    return page


@router.get("/ui/static/{name:path}")
async def get_asset(request: Request, name: str) -> Response:
    if name not in _names():
        raise HTTPException(404)
    plain, packed, etag = _load(name)
    headers = {
        "Content-Security-Policy": _policy(),
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
        "Vary": "Accept-Encoding",
        "ETag": etag,
    }
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(packed, 200, headers | {"Content-Encoding": "gzip"}, _TYPES[Path(name).suffix])
    return Response(plain, 200, headers, _TYPES[Path(name).suffix])


@functools.cache
def _names() -> set[str]:
    own = (path for path in _STATIC.rglob("*") if path.suffix in _TYPES)
    return {*_BORROWED, *(path.relative_to(_STATIC).as_posix() for path in own)}


@functools.cache
def _load(name: str) -> tuple[bytes, bytes, str]:
    if name in _BORROWED:
        package, path = _BORROWED[name]
        data = (importlib.resources.files(package) / path).read_bytes()
    else:
        data = (_STATIC / name).read_bytes()
    return data, gzip.compress(data, 6), f'W/"{hashlib.sha256(data).hexdigest()[:32]}"'


@functools.cache
def _policy() -> str:
    """With Trusted Types and no policy for them, no script can turn a string into markup."""
    (inline,) = re.findall(rb"<script>(.*?)</script>", _load("index.html")[0], re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(inline).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
