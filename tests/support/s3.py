"""S3 servers on loopback, and a proxy in front of one that logs requests, delays them and injects failures."""

import http.client
import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
on_both_servers = pytest.mark.parametrize(
    "s3_endpoint", ["moto", pytest.param("seaweed", marks=pytest.mark.full)], indirect=True
)


def isolate_environment():
    """No client may find the user's credentials, a real endpoint or a metadata service."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        FSSPEC_CONFIG_DIR=os.devnull,
    )


@contextmanager
def using(endpoint):
    """Points this process, and the ranks and commands that it starts, at an endpoint."""
    from torchtitan.utils.remote import s3

    before = os.environ["AWS_ENDPOINT_URL"]
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    s3.connect.cache_clear()
    try:
        yield
    finally:
        os.environ["AWS_ENDPOINT_URL"] = before
        s3.connect.cache_clear()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def request(endpoint, method, path, body=None, headers=None):
    """An unsigned request. Returns the response and its body."""
    connection = http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response, response.read()
    finally:
        connection.close()


def make_bucket(endpoint, name):
    from torchtitan.utils.remote import Url

    response, body = request(endpoint, "PUT", f"/{name}")
    assert response.status == 200, body
    return Url(f"s3://{name}")


@contextmanager
def serving(command, port):
    """Runs a server, and yields its endpoint once it answers."""
    endpoint, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                with suppress(OSError):
                    request(endpoint, "PUT", "/first")
                    if request(endpoint, "PUT", "/first/object", b"ready" * 1000)[0].status == 200:
                        break
                time.sleep(0.1)
            yield endpoint
        finally:
            process.kill()


def moto_server():
    port = free_port()
    return serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port)


def seaweed_server(folder):
    """SeaweedFS, a real server. `weed` must be on the PATH."""
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", **ports}
    options |= {"s3": "true", "s3.port.iceberg": 0, "s3.config": folder / "identities.json"}
    options |= {"volume.max": 1000, "master.volumeSizeLimitMB": 64, "volume.minFreeSpace": "100MiB"}
    options |= {f"{part}.localSocket": folder / f"{part}.sock" for part in ("filer", "s3")}
    # Signed requests are verified. Only this module's own requests are anonymous.
    user = {"name": "user", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]}
    identities = [identity | {"actions": ["Admin"]} for identity in (user, {"name": "anonymous"})]
    options["s3.config"].write_text(json.dumps({"identities": identities}))
    return serving(["weed", "server", *(f"-{name}={value}" for name, value in options.items())], ports["s3.port"])


@dataclass
class Request:
    method: str
    key: str  # with the bucket. A listing has only the bucket, and its prefix is in the query
    query: str
    range: str | None
    sent: int  # bytes to the server
    received: int = 0
    fault: str | None = None


@dataclass
class Rule:
    fault: str
    method: str
    pattern: str
    times: float
    after: int
    hits: int = 0  # matching requests so far, including the `after` that were let through

    @property
    def fired(self):
        return self.hits > self.after


ERRORS = {"error": (500, "InternalError"), "slow_down": (503, "SlowDown"), "denied": (403, "AccessDenied")}


class Proxy(ThreadingHTTPServer):
    """Use it as a context manager. `requests` is its log, and `latency` is added to each request, in seconds."""

    request_queue_size = 512

    def __init__(self, upstream, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.latency = upstream, latency
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.rules = [], []
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def inject(self, fault, method="", pattern="", times=1, after=0):
        """Fails `times` requests, which may be math.inf, after letting `after` through. Returns the rule.

        `method` and `pattern` are regular expressions, and `pattern` is searched in "bucket/key?query". The faults:
        error, slow_down and denied answer 500, 503 and 403. reset and stall never answer. None of those reaches the
        server. lost resets after the server has acted, and truncate and stall_body send half of the response's body.
        """
        assert fault in (*ERRORS, "reset", "stall", "lost", "truncate", "stall_body")
        self.rules.append(rule := Rule(fault, method, pattern, times, after))
        return rule

    def record(self, entry):
        with self.lock:
            self.requests.append(entry)
            for rule in self.rules:
                is_match = re.match(rule.method, entry.method) and re.search(rule.pattern, f"{entry.key}?{entry.query}")
                if is_match and rule.hits < rule.after + rule.times:
                    rule.hits += 1
                    if rule.fired:
                        entry.fault = rule.fault
                        return

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # clients give up, and are killed
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, target, length = self.server, urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return self.reset()
        entry = Request(self.command, unquote(target.path[1:]), unquote(target.query), self.headers["Range"], length)
        proxy.record(entry)
        time.sleep(proxy.latency)
        if entry.fault in ERRORS:
            status, code = ERRORS[entry.fault]
            answer = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode()
            return self.answer(status, [("Content-Length", len(answer))], answer)
        if entry.fault in ("reset", "stall"):
            return self.reset(stall=entry.fault == "stall")
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        response, answer = request(proxy.upstream, self.command, self.path, body, headers)
        entry.received = len(answer)
        if entry.fault == "lost" or (entry.fault and not answer):
            return self.reset()
        dropped = ("connection", "transfer-encoding", "content-length")
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in dropped]
        headers.append(("Content-Length", response.getheader("Content-Length", len(answer))))
        self.answer(response.status, headers, answer[: len(answer) // 2] if entry.fault else answer)
        if entry.fault == "stall_body":
            self.reset(stall=True)
        self.close_connection |= bool(entry.fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reset(self, stall=False):
        if stall:
            self.connection.recv(1)  # returns when the client gives up
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *_):
        pass
