"""The service's settings, read from MILEPOST_* variables."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from milepost_core.protocol.errors import InvalidRequest


def _endpoint(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL such as http://host:9000")
    return url.rstrip("/")


def _hosts(given: object) -> object:
    if not isinstance(given, str):
        return given
    hosts = given.lower().replace(",", " ").split()
    if odd := [
        host for host in hosts if not re.fullmatch(r"([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", host, re.ASCII)
    ]:
        raise ValueError(f"must be hosts such as hooks.slack.com,relay:8080, and not {odd[0]!r}")
    return hosts


Endpoint = Annotated[str, AfterValidator(_endpoint)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MILEPOST_", env_ignore_empty=True, allow_inf_nan=False)

    data_dir: Annotated[Path, AfterValidator(Path.expanduser)] = Field(
        default_factory=lambda: platformdirs.user_data_path("milepost")
    )
    database_url: SecretStr | None = None
    storage_url: str | None = None
    s3_endpoint: Endpoint | None = None
    s3_public_endpoint: Endpoint | None = None
    s3_checksum: Literal["auto", "crc32", "md5"] = "auto"
    s3_addressing: Literal["auto", "path", "virtual"] = "auto"
    admin_token: SecretStr | None = None
    gc_grace_secs: float = Field(default=900, ge=0)
    gc_interval_secs: float = Field(default=60, ge=0, le=86400)
    lease_secs: float = Field(default=300, ge=1, le=86400)
    parts_wait_secs: float = Field(default=86400, ge=0)
    url_ttl_secs: int = Field(default=900, ge=1, le=7 * 86400)
    max_upload_bytes: int = Field(default=100 << 30, ge=1)
    memory_bytes: int = Field(default=512 << 20, ge=16 << 20)
    idle_secs: int = Field(default=75, ge=1, le=86400)
    telemetry_copy_secs: float = Field(default=20, gt=0, le=86400)
    public_url: Endpoint | None = None
    webhook_hosts: Annotated[frozenset[str], NoDecode, BeforeValidator(_hosts)] = frozenset()
    log_format: Literal["auto", "json", "text"] = "auto"
    log_level: Literal["info", "warning", "error"] = "info"

    @field_validator("admin_token")
    @classmethod
    def _hard_to_guess(cls, token: SecretStr | None) -> SecretStr | None:
        text = token.get_secret_value() if token else None
        if text is not None and (len(text) < 16 or not all("!" <= char <= "~" for char in text)):
            raise ValueError("must be at least 16 printable ASCII characters, with no spaces")
        return token

    @classmethod
    def from_environment(cls) -> "Settings":
        try:
            return cls()
        except RuntimeError:
            raise InvalidRequest("this account has no home folder, so set MILEPOST_DATA_DIR") from None
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
            raise InvalidRequest(f"MILEPOST_{str(first['loc'][0]).upper()} {reason}") from None
