"""Takes a request's body to disk: one file, or several as multipart."""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator

import blake3
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from milepost_core.files.gathering import Input
from milepost_core.files.source import Source
from milepost_core.format.members import MAX_FILES, check_names
from milepost_core.protocol import digests
from milepost_core.protocol.errors import InvalidRequest, ServiceUnavailable, TooLarge
from milepost_server.disk import Disk
from milepost_server.settings import Settings

_DIGEST = r"(?ai)sha-(256|512)=:[A-Za-z0-9+/=]*:"
_MAX_HEADER_BYTES = 16 << 10
_UNNAMED = "checkpoint.bin"


def check_size(size: int, settings: Settings) -> None:
    if size > settings.max_upload_bytes:
        raise TooLarge(
            f"the upload is over {settings.max_upload_bytes:,} bytes (MILEPOST_MAX_UPLOAD_BYTES); "
            "`milepost push` has no such limit"
        )


class Body:
    """All its files share one temporary file that has no name, so not even a crash leaves anything."""

    def __init__(
        self, settings: Settings, content_type: str, content_digest: str | None, filename: str | None
    ) -> None:
        if content_digest is not None and not re.search(_DIGEST, content_digest):
            raise InvalidRequest("Content-Digest must be sha-256=:BASE64: or sha-512=:BASE64:")
        self._check = digests.Check(content_digest or "")
        self._contents = blake3.blake3()
        self._starts: list[tuple[str, int]] = []
        self._settings, self._received = settings, 0
        self.size, self._parts = 0, None
        kind, options = parse_options_header(content_type)
        if not kind.lower().startswith(b"multipart/"):
            self.begin(filename or _UNNAMED)
        elif filename is None and options.get(b"boundary"):
            self._parts = _Parts(self, options[b"boundary"])
        else:
            raise InvalidRequest("a multipart body needs a boundary, and names its files itself")
        with _on_disk():
            self._file = tempfile.TemporaryFile(dir=settings.data_dir)  # noqa: SIM115

    def write(self, data: Iterable[bytes]) -> None:
        with _on_disk():
            Disk(self._settings.data_dir).require(0)
        for part in data:
            self._received += len(part)
            check_size(self._received, self._settings)
            self._check.update(part)
            (self._parts.write if self._parts else self.append)(part)

    def begin(self, name: str) -> None:
        check_names([name])
        if len(self._starts) == MAX_FILES:
            raise TooLarge(f"a checkpoint may have {MAX_FILES:,} files at most")
        self._starts.append((name, self.size))

    def append(self, data: bytes) -> None:
        self._contents.update(data)
        with _on_disk():
            self.size += self._file.write(data)

    def finish(self) -> tuple[list[Input], str]:
        """The files, and a digest of their names and bytes."""
        self._check.require()
        if self._parts and not self._parts.complete:
            raise InvalidRequest("the multipart body is cut short")
        if not self._starts or not (self.size or self._parts):
            raise InvalidRequest("the body is empty; send a file, as with `curl -X POST -T FILE`")
        with _on_disk():
            self._file.flush()
        check_names([name for name, _ in self._starts])
        whole = Source.of_descriptor(self._file.fileno(), self.size)
        ends = [start for _, start in self._starts[1:]] + [self.size]
        inputs = [
            Input(name, whole.part(at, end - at)) for (name, at), end in zip(self._starts, ends, strict=True)
        ]
        if any(each.name.endswith("/") and each.source.size for each in inputs):
            raise InvalidRequest("a file's name must not end with a slash")
        self._contents.update(repr(self._starts).encode())
        return inputs, self._contents.hexdigest()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class _Parts:
    def __init__(self, body: Body, boundary: bytes) -> None:
        self.complete = False
        self._body, self._headers = body, bytearray()
        with _parsing():
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._header,
                    "on_header_value": self._header,
                    "on_header_end": lambda: self._headers.extend(b"\n"),
                    "on_headers_finished": self._begin,
                    "on_part_data": lambda data, start, end: body.append(data[start:end]),
                    "on_end": lambda: setattr(self, "complete", True),
                },
            )

    def write(self, data: bytes) -> None:
        with _parsing():
            self._parser.write(data)

    def _header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MAX_HEADER_BYTES:
            raise InvalidRequest("a part's headers are too long")

    def _begin(self) -> None:
        # A header's name and value arrive with nothing between them.
        headers, self._headers = bytes(self._headers), bytearray()
        disposition = re.search(rb"(?im)^content-disposition(.*)$", headers)
        name = parse_options_header(disposition[1] if disposition else b"")[1].get(b"filename")
        if not name:
            raise InvalidRequest("each part must be a file, as with `-F file=@PATH`; put labels in the query")
        if re.search(rb"(?im)^content-transfer-encoding\s*(base64|quoted-printable)", headers):
            raise InvalidRequest("send each part's bytes as they are, with no Content-Transfer-Encoding")
        self._body.begin(name.replace(b"%22", b'"').decode(errors="surrogateescape"))


@contextlib.contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServiceUnavailable(f"the service cannot hold the upload on its disk: {error}") from error


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise InvalidRequest(f"the multipart body is malformed: {error}") from error
