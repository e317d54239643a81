"""What a job can tell of its own code: its command, its git commit and its libraries."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from milepost.errors import InvalidRequest
from milepost_core.protocol.catalog import Provenance
from milepost_core.protocol.fields import printable, shortened

HIDDEN = "***"

_GIT_SECS = 2
_COMMAND_BYTES, _MAX_LIBRARIES, _MAX_VERSION = 24_000, 300, 40
# `--hf-token` and `apiKey` are secrets, and `--tokenizer`, `--max_tokens` and `--pad_token` are not.
_SECRET_NAME = (
    r"[\w.+-]{0,100}?(?:(?<!pad[_-])(?<![be]os[_-])(?<!unk[_-])token|(?:api|access|secret)[_-]?keys|key|secrets?"
    r"|pass(?:words?|wd|phrase)?|pwd?|credentials?|creds|auth(?:orization)?|cookie|dsn|webhook|sas|jwt)"
    r"(?:[_.-]?(?:id|url|value|str|string|header|read|write|b64|base64|\d{1,2}))?"
)
_SECRET_FLAG = re.compile(_SECRET_NAME, re.IGNORECASE)
_SECRET_PAIR = re.compile(rf"(?s)({_SECRET_NAME}=).+", re.IGNORECASE)
_VALUE = r"""(?:"(?:[^"\\]|\\.)*"|'[^']*'|[^\s,}]+)"""
# The first group of each stays, and the rest is hidden. Each has a bound or an anchor that keeps it linear.
_SECRET_PARTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)(?:[^/\s]+|[^/\s:]+:(?!\d+/)(?:(?!://)\S){1,200})(?=@)",
        r"(://(?:(?!://)[^\s?])+\?)\S+",
        r"(hooks\.slack\.com/|discord(?:app)?\.com/api/webhooks/)\S+",
        r"(\b(?:bearer|basic) )\S+",
        r"(\b(?:authorization|cookie):\s*)[^\n'\"]+",
        r"(?s)(PRIVATE KEY-----).+",
        rf"""((?<![\w.+-]){_SECRET_NAME}["']?\s*[:=]\s*){_VALUE}""",
        rf"((?<!\S)-{_SECRET_NAME} +)(?!--){_VALUE}",
        r"(?<![a-z0-9])((?:mp|hf|gh[pousr]|github_pat|whsec|wandb_v1)_|sk-|glpat-|xox\w-|(?-i:AKIA|ASIA|AIza|eyJ))"
        r"(?=[\w-]{16})(?-i:(?=[\w-]{0,60}[A-Z]))[\w.-]+",
    )
]


def is_wanted(given: bool | None) -> bool:
    text = (os.environ.get("MILEPOST_PROVENANCE") or "on").strip().lower()
    if text not in ("on", "off", "1", "0", "true", "false"):
        raise InvalidRequest(f"MILEPOST_PROVENANCE must be on or off, not {text!r}")
    return text in ("on", "1", "true") if given is None else given


def collect() -> Provenance:
    return Provenance(without_secrets(sys.argv), versions=_versions(), **_git())


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """It goes by an option's name, by a value's form, and by the values of secret variables."""
    known = [value for name, value in os.environ.items() if len(value) >= 8 and _SECRET_FLAG.fullmatch(name)]
    kept: list[str] = []
    room = _COMMAND_BYTES
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if (room := room - len(ascii(argument))) < 0 or len(kept) == 999:
            return [*kept, "..."]
        is_option = not before.isalnum()  # some programs take settings as `wandb.api_key VALUE`
        if is_option and _SECRET_FLAG.fullmatch(before) and not argument.startswith("--"):
            argument = HIDDEN
        elif pair := _SECRET_PAIR.fullmatch(argument):
            argument = pair[1] + HIDDEN
        for secret in known:
            argument = argument.replace(secret, HIDDEN)
        for pattern in _SECRET_PARTS:
            argument = pattern.sub(rf"\g<1>{HIDDEN}", argument)
        kept.append(printable(argument))
    return kept


@functools.cache
def _git() -> dict[str, Any]:
    """Of the repository that holds the script, or else the working folder. One rank asks for all."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    for folder in _folders(script) if os.environ.get("RANK", "0") == "0" else ():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(
                status, cwd=folder, capture_output=True, check=True, timeout=_GIT_SECS, errors="replace"
            )
            lines = done.stdout.splitlines()
            found = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
            return {
                "git_commit": None if found["branch.oid"] == "(initial)" else found["branch.oid"],
                "git_branch": None
                if found["branch.head"] == "(detached)"
                else shortened(found["branch.head"], 256),
                "git_dirty": len(lines) > len(found),
            }
    return {}


def _folders(script: str | None) -> Iterator[Path]:
    """An installed script is not the user's own code, even if its environment lies in some repository."""
    if script and not Path(script).is_relative_to(sys.prefix):
        yield Path(script).parent
    yield Path()


def _versions() -> dict[str, str]:
    """Those of the libraries that are imported. It runs none of their code, which might import more."""
    found = {}
    for name, module in sorted(sys.modules.copy().items(), key=lambda each: each[0]):
        if name.isidentifier() and not name.startswith("_") and name not in sys.stdlib_module_names:
            version = getattr(module, "__dict__", {}).get("__version__")
            if isinstance(version, str) and version.isprintable() and version:
                found[name] = shortened(str.__str__(version), _MAX_VERSION)
    own = {"python": platform.python_version()}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        own["milepost"] = importlib.metadata.version("milepost")
    return own | dict(list(found.items())[:_MAX_LIBRARIES])
