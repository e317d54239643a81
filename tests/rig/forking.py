"""Python processes that start without waiting for imports: forks of one that has done only those.

Each is a real child of this process, with its own environment, folder and streams, and ends as any
interpreter does. To test what is imported, or what a module does as it is imported, use `subprocess`.
"""

import atexit
import ctypes
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

CLIENT = ("milepost.cli.main",)
SERVICE = (
    *CLIENT,
    *("milepost_server.runtime.commands", "milepost_server.storage.s3", "uvicorn.protocols.http.auto"),
    *("sqlalchemy.dialects.sqlite", "sqlalchemy.dialects.postgresql", "psycopg"),
)
TORCH = ("milepost.integrations.torch", "torch", "torch._dynamo", "torchdata.stateful_dataloader")

_PR_SET_CHILD_SUBREAPER = 36
_parents, _lock = {}, threading.Lock()


class Popen(subprocess.Popen):
    """For `[sys.executable, ...]` with a script, `-m` or `-c`. Whatever a fork cannot do starts as usual."""

    def __init__(self, command, preload=CLIENT, **options):
        self._preload = tuple(preload)
        self._forks = (
            sys.platform == "linux"
            and command[0] == sys.executable
            and (command[1] in ("-m", "-c") or not str(command[1]).startswith("-"))
            and options.keys() <= {"cwd", "env", "stdin", "stdout", "stderr", "text"}
            and _read_at_start(options.get("env") or os.environ) == _AT_START
        )
        super().__init__(command, **options)

    def _execute_child(self, command, *details):
        if not self._forks:
            return super()._execute_child(command, *details)
        (cwd, env), pipes = details[4:6], details[9:15]
        order = {
            "arguments": [os.fspath(each) for each in command[1:]],
            "cwd": os.path.abspath(cwd or "."),
            "env": {name: os.fspath(value) for name, value in (os.environ if env is None else env).items()},
        }
        streams = [own if pipes[at] == -1 else pipes[at] for own, at in enumerate((0, 3, 5))]
        with _lock:
            channel = _parent(self._preload)
            socket.send_fds(channel, [json.dumps(order).encode()], streams)
            self.pid = int(channel.recv(32))
        self._child_created = True
        return self._close_pipe_fds(*pipes)


def run(command, preload=CLIENT, *, input=None, timeout=None, **options):
    """As `subprocess.run`, with both outputs captured as text."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Popen(command, preload, **pipes | {"text": True} | options) as process:
        try:
            output = process.communicate(input, timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def _read_at_start(env):
    early = ("PYTHON", "LD_", "MALLOC_", "OMP_NUM", "LANG", "LC_", "TZ")
    return {name: value for name, value in env.items() if name.startswith(early)}


_AT_START = _read_at_start(os.environ)


def _parent(preload):
    if preload not in _parents:
        # A fork's own parent leaves at once. This makes it ours, so that we can wait for it.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        env = {name: value for name, value in os.environ.items() if not name.startswith("MILEPOST_")}
        with theirs:
            command = [sys.executable, "-P", Path(__file__).with_name("preloaded.py"), *preload]
            process = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, env=env | _AT_START)
        atexit.register(lambda: (ours.close(), process.kill(), process.wait()))
        if not ours.recv(32):
            raise RuntimeError(f"could not import {preload}")
        _parents[preload] = ours
    return _parents[preload]
