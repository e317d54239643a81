import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.rig.process import Server, free_ports, program


class Postgres(Server):
    stop_signal = signal.SIGINT

    def __init__(self, fsync=True):
        self.flags = [] if fsync else ["-F"]
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        initdb = (
            debians[-1] if debians else program("initdb", "install PostgreSQL: apt-get install postgresql")
        )
        self.bin = Path(initdb).resolve().parent
        # It refuses to run as root, so it needs a folder that another user can reach.
        super().__init__(tempfile.mkdtemp(prefix="milepost-postgres-"))
        self.as_user = {"user": "nobody", "cwd": self.folder} if os.geteuid() == 0 else {}
        if self.as_user:
            shutil.chown(self.folder, "nobody")
        self.port = free_ports()
        command = [
            self.bin / "initdb",
            "-D",
            self.folder / "data",
            "-U",
            "postgres",
            "-A",
            "trust",
            "-E",
            "UTF8",
        ]
        subprocess.run(
            [*command, "--no-sync", "--no-locale"], check=True, capture_output=True, **self.as_user
        )

    def launch(self):
        listen = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.spawn([self.bin / "postgres", "-D", self.folder / "data", *listen, *self.flags], **self.as_user)

    def is_ready(self):
        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True

    def url(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class PgBouncer(Server):
    """In transaction mode, with fewer connections than the service has."""

    def __init__(self, postgres):
        debians = Path("/usr/sbin/pgbouncer")
        self.program = debians if debians.exists() else program("pgbouncer", "apt-get install pgbouncer")
        super().__init__(tempfile.mkdtemp(dir=postgres.folder))
        self.folder.chmod(0o755)
        self.port, self.as_user = free_ports(), postgres.as_user
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        )

    def launch(self):
        self.spawn([self.program, self.folder / "pgbouncer.ini"], **self.as_user)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
