"""A real PostgreSQL server of the tests' own, on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "s3cret-for-tests"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _binaries():
    found = [*glob.glob("/usr/lib/postgresql/*/bin/initdb"), shutil.which("initdb")]
    assert found[0], "PostgreSQL is not installed: initdb is neither on PATH nor under /usr/lib/postgresql"
    return Path(found[0]).parent


class Server:
    """`prefix` goes in front of its commands, for example to run them in a network namespace."""

    def __init__(self, host="127.0.0.1", prefix=()):
        self.home = Path(tempfile.mkdtemp(prefix="serialjobs-postgres-"))
        self.host, self.port, self.prefix = host, free_port(), list(prefix)
        self.url = self.url_for("jobs")
        (self.home / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # the server refuses to run as root
            shutil.chown(self.home, "nobody")
            self.prefix += ["runuser", "-u", "nobody", "--"]
        self._run("initdb", "-U", "jobs", "-A", "scram-sha-256", "--pwfile", self.home / "password", "-N")
        with open(self.home / "data" / "postgresql.conf", "a") as settings:
            settings.write(f"listen_addresses = '{host}'\nport = {self.port}\nunix_socket_directories = ''\n")
        with open(self.home / "data" / "pg_hba.conf", "a") as access:
            access.write("host all all samenet scram-sha-256\n")
        self.start()

    def url_for(self, role, database="postgres"):
        return f"postgresql://{role}:{PASSWORD}@{self.host}:{self.port}/{database}"

    def _run(self, program, *args):
        command = [*self.prefix, _binaries() / program, "-D", self.home / "data", *args]
        done = subprocess.run(command, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        self._run("pg_ctl", "start", "-w", "-l", self.home / "log")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def sql(self, statement, *args):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, args or None)
            return cursor.fetchall() if cursor.description else None

    @contextmanager
    def role(self, name, *alterations):
        """Gives the URL for a new role with no privileges."""
        self.sql(f"create role {name} login password '{PASSWORD}'")
        try:
            for alteration in alterations:
                self.sql(f"alter role {name} {alteration}")
            yield self.url_for(name)
        finally:
            self.sql("select pg_terminate_backend(pid, 60000) from pg_stat_activity where usename = %s", name)
            self.sql(f"drop role {name}")

    def sessions(self):
        """The pids of serialjobs' connections."""
        return {
            pid
            for (pid,) in self.sql("select pid from pg_stat_activity where application_name = 'serialjobs'")
        }

    def lockers(self, granted=True):
        """The pids of the sessions that hold a key, or that wait for one."""
        keys = "select pid from pg_locks where locktype = 'advisory' and objsubid = 1 and granted = %s"
        return [pid for (pid,) in self.sql(keys, granted)]

    def terminate(self, *pids):
        assert pids
        self.sql("select pg_terminate_backend(pid) from unnest(%s::int[]) as pid", list(pids))
        while self.sessions() & set(pids):
            pass

    def close(self):
        if (self.home / "data" / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.home)
