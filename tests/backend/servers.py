"""Real servers for a compiler cache, on loopback, for the length of a test."""

import contextlib
import os
import signal
import socket
import subprocess
import time


def redis(folder, password):
    options = ["--bind", "127.0.0.1", "--requirepass", password, "--save", ""]
    return _serving(folder / "redis.log", "redis-server", *options)


def distccd(folder):
    options = ["--daemon", "--no-detach", "--log-stderr", "--log-level=info", "--jobs=2"]
    loopback = ["--listen=127.0.0.1", "--allow=127.0.0.1"]
    return _serving(folder / "distccd.log", "distccd", *options, *loopback)


@contextlib.contextmanager
def _serving(log, *command):
    """Yield the server's process and its port, once it accepts connections."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # As root, distccd becomes another user, who cannot enter pytest's folders.
    how = {"cwd": log.parent, "env": {**os.environ, "TMPDIR": "/tmp"}, "start_new_session": True}
    with (
        log.open("wb") as file,
        subprocess.Popen(
            [*command, "--port", str(port)], stdout=file, stderr=file, **how
        ) as server,
    ):
        try:
            deadline = time.monotonic() + 60
            while not _accepts(port):
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield server, port
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _accepts(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
