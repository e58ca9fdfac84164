"""S3 servers on loopback, for the tests and the fault script: moto, SeaweedFS, and a relay that makes either fail."""

from __future__ import annotations

import http.client
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LOOPBACK = "127.0.0.1"
KEY = "dummy-key-for-tests"
SECRET = "dummy-secret-for-tests"
# With these, the client has no credentials and nowhere to look for any, so it sends nothing.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
}
_START_SECONDS = 120
# As `python -m moto.server`, which would list its own source folder for every request, and log each one.
_MOTO = """
import functools, logging, moto.backends, moto.server
modules = moto.backends.list_of_moto_modules
moto.backends.list_of_moto_modules = functools.cache(lambda: list(modules()))
logging.getLogger("werkzeug").setLevel(logging.ERROR)
moto.server.main()
"""


def go_offline() -> None:
    """Keep this process and its children away from the user's own cloud."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(OFFLINE)


def environment(endpoint: str) -> dict[str, str]:
    return OFFLINE | {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


def new_bucket(endpoint: str) -> str:
    """Returns its URL."""
    import s3fs

    name = f"bucket-{secrets.token_hex(4)}"
    s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint).call_s3("create_bucket", Bucket=name)
    return f"s3://{name}"


@contextmanager
def moto() -> Iterator[str]:
    """Gives its endpoint. It takes any credentials."""
    (port,) = _free_ports(1)
    with _serving([sys.executable, "-c", _MOTO, "--host", LOOPBACK, "--port", str(port)], port):
        yield f"http://{LOOPBACK}:{port}"


@contextmanager
def seaweedfs(program: str) -> Iterator[str]:
    """Gives its endpoint. It takes only `KEY` and `SECRET`."""
    parts = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(parts, _free_ports(len(parts)), strict=True))
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "users.json").write_text(json.dumps({"identities": [user]}))
        settings = ports | {
            "dir": folder,
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 2000,  # Each bucket takes several.
            "volume.preStopSeconds": 0,
            "filer.localSocket": f"{folder}/filer.sock",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.config": f"{folder}/users.json",
            "s3.port.iceberg": 0,
        }
        command = [program, f"-logdir={folder}", "server", "-s3", *(f"-{k}={v}" for k, v in settings.items())]
        with _serving(command, ports["s3.port"]):
            yield f"http://{LOOPBACK}:{ports['s3.port']}"


class Relay(ThreadingHTTPServer):
    """Passes requests on to a server, as `verdict(method, path)` says for each.

    None passes it on. "500" and "503" answer so, "drop" hangs up, "lose reply" hangs up after the server has obeyed,
    and "cut reply" hangs up halfway through the answer. "404" is the bare answer of a gateway with no server behind it.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, endpoint: str) -> None:
        super().__init__((LOOPBACK, 0), _Relaying)
        self.target = endpoint.removeprefix("http://")
        self.endpoint = f"http://{LOOPBACK}:{self.server_port}"
        self.verdict: Callable[[str, str], str | None] = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # Clients are killed on purpose.
            super().handle_error(request, client_address)


class _Relaying(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Relay

    def relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        verdict = self.server.verdict(self.command, self.path)
        if verdict == "drop" or len(body) < length:
            self.close_connection = True
            return
        if verdict == "404":
            self.answer(404, [("Content-Length", "0")], b"")
            return
        if verdict in ("500", "503"):
            code = "InternalError" if verdict == "500" else "SlowDown"
            content = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode()
            self.answer(int(verdict), [("Content-Length", str(len(content)))], content)
            return
        with closing(http.client.HTTPConnection(self.server.target, timeout=120)) as connection:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            content = reply.read()
        kept = [pair for pair in reply.getheaders() if pair[0].lower() not in ("connection", "transfer-encoding")]
        if reply.getheader("Content-Length") is None:
            kept.append(("Content-Length", str(len(content))))
        self.close_connection = verdict is not None
        if verdict != "lose reply":
            self.answer(reply.status, kept, content[: len(content) // 2] if verdict else content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def answer(self, status: int, headers: list[tuple[str, str]], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments: object) -> None:
        pass


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _serving(command: list[str], port: int) -> Iterator[None]:
    with tempfile.TemporaryFile() as log:
        own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | OFFLINE
        server = subprocess.Popen(command, stdout=log, stderr=log, env=own)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()[-3000:]}")
                time.sleep(0.05)
            yield
        finally:
            server.kill()
            server.wait()


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
