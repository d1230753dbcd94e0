"""A Hugging Face hub on loopback, which has one repo under all names own/*, and misbehaves when a test tells it to.

Like the real hub, it redirects the request for a file to a CDN, whose ETag is not the file's SHA-256.
"""

import contextlib
import hashlib
import http.server
import json
import re
import sys
import threading
import zlib
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.hf_api
import numpy as np
import pytest

from strata.benchmarks.gguf_layout import lay_out
from strata.kernels.formats import FORMATS
from support.network_guard import LOOPBACK, confined_to

COMMIT = "c0" * 20
FILE_BYTES = 1_000_000
HEADER_READ_BYTES = 1 << 16  # what the look at a file's header costs before its download


def gguf_files(name="m.gguf", *, shards=1, seed=0, layer=0, metadata=()):
    """Returns the files of a model, by name. Each has a valid header and FILE_BYTES bytes, most of them random."""
    random = np.random.default_rng(seed)

    def layouts(floats):
        entries = [[(f"blk.{layer}.tensor{shard}", (floats,), FORMATS["F32"])] for shard in range(shards)]
        return lay_out(Path(name), {"general.architecture": "qwen3moe", **dict(metadata)}, entries)

    files = {}
    for shard, sized in enumerate(layouts(floats=8)):
        data_bytes = FILE_BYTES - len(sized.header)
        header = layouts(floats=data_bytes // 4)[shard].header
        files[sized.path.as_posix()] = header + random.integers(1, 256, data_bytes, np.uint8).tobytes()
    return files


class MockHub(http.server.ThreadingHTTPServer):
    """The server. A test sets the fields of the second group, and reads those of the third."""

    def __init__(self):
        super().__init__((LOOPBACK, 0), _Handler)
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        self.strata = [sys.executable, "-m", "support.network_guard", str(self.server_port)]  # the command, confined

        self.files = {}  # the repo's contents, by path
        self.other_repos = {}  # the contents of further repos, by their names
        self.served_instead = {}  # bytes that the CDN sends in place of a file's own
        self.refusals = {"list": [], "head": [], "get": []}  # a status and headers for each of the next requests
        self.drops_after_bytes = None  # of each response
        self.fails_from_byte = None  # of each file
        self.ignores_ranges = False
        self.stalls = False  # before the last byte of a response

        self.requests = 0
        self.sent_bytes = 0
        self.has_stalled = threading.Event()
        self.closing = threading.Event()
        self.strays = []  # the addresses of requests that were aimed elsewhere, and were stopped

    def files_of(self, repo):
        """Returns a repo's contents, or None if there is no such repo."""
        return self.other_repos.get(repo, self.files if repo.lower().startswith("own/") else None)


@contextlib.contextmanager
def serve_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


@contextlib.contextmanager
def hub_in_place(folder):
    """Yields a mock hub that stands in for the real one, with empty caches in `folder`.

    Any request to another address is stopped before it is sent, and fails the test. A child process has that guard
    if it is started as `hub.strata`.
    """
    with serve_hub() as hub, pytest.MonkeyPatch.context() as patch, confined_to(hub.server_port) as hub.strays:
        patch.setenv("STRATA_CACHE", str(folder / "cache"))
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HOME", str(folder / "hf"))
        patch.setenv("HF_HUB_CACHE", str(folder / "hf/hub"))
        patch.setenv("HF_HUB_OFFLINE", "0")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("HF_TOKEN", "hf_test")
        patch.setenv("no_proxy", LOOPBACK)

        # huggingface_hub computes these from the variables when it is imported, which this process has done already.
        constants = huggingface_hub.constants
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "hf/hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)

        huggingface_hub.close_session()  # the guard sees only new connections
        try:
            yield hub
        finally:
            huggingface_hub.close_session()
        assert not hub.strays


def cdn_etag(data):
    return f'"{zlib.crc32(data):064x}"'


def _listing_entry(path, data):
    git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": path, "size": len(data), "oid": git_hash}
    if path.endswith((".gguf", ".safetensors")):
        entry["oid"] = "0" * 40  # git hashes the LFS pointer, not the file
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 135}
    return entry


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        listed = re.match(r"/api/models/([^/]+/[^/]+)/tree/main", self.path)
        if listed and (files := hub.files_of(listed[1])) is not None:
            if not self._refuses("list"):
                self._reply(200, body=json.dumps([_listing_entry(*file) for file in files.items()]).encode())
        elif resolved := re.fullmatch(rf"/([^/]+/[^/]+)/resolve/(?:main|{COMMIT})/(.*)", self.path):
            self._reply(302, {"Location": f"/cdn/{resolved[1]}/{resolved[2]}", "X-Repo-Commit": COMMIT})
        elif on_cdn := re.fullmatch("/cdn/([^/]+/[^/]+)/(.*)", self.path):
            if not self._refuses(self.command.lower()):
                self._send_file(hub.files_of(on_cdn[1]), on_cdn[2])
        else:
            self._reply(404)

    def _refuses(self, kind):
        refusals = self.server.refusals[kind]
        if not refusals:
            return False
        self._reply(*refusals.pop(0))
        return True

    def _reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # the client may have read all that it wants
            self.wfile.write(body)

    def _send_file(self, files, path):
        hub = self.server
        data = hub.served_instead.get(path, files[path])
        status, start, end = 200, 0, len(data)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and not hub.ignores_ranges:
            status, start, end = 206, int(wanted[1]), int(wanted[2] or end - 1) + 1

        body = data[: hub.fails_from_byte][start:end][: hub.drops_after_bytes]
        stalls = hub.stalls and self.command == "GET" and end == len(data)
        if self.command == "HEAD":
            body = b""
        elif stalls:
            body = body[:-1]
        hub.sent_bytes += len(body)
        self._reply(status, {"Content-Length": end - start, "ETag": cdn_etag(files[path])}, body)
        if stalls:
            hub.has_stalled.set()
            hub.closing.wait()
