"""As much of Google's and Azure's storage as a run uses, in memory."""

import itertools
import re
import threading
import time
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support.s3 import BUCKET, Handler, LoopbackServer

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
PAGE_KEYS = 3


class Blob(NamedTuple):
    data: bytes
    generation: int

    @property
    def etag(self):
        return f'"{self.generation}"'


class MockCloud(LoopbackServer):
    def __init__(self, scheme, monkeypatch):
        super().__init__({"gs": _Google, "az": _Azure}[scheme])
        self.url = f"{scheme}://{BUCKET}/run"
        variable = {"gs": "GOOGLE_BASE_URL", "az": "AZURE_STORAGE_ENDPOINT"}[scheme]
        monkeypatch.setenv(variable, self.endpoint)
        self.blobs = {}
        self.generations = itertools.count(1)
        self.lock = threading.Lock()
        self.write_interval = 0.0  # for one name. Google's is a second.
        self.written_at = {}
        self.throttled = 0
        self.queries = []


class _Service(Handler):
    def serve(self, body):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.server.queries.append(self.query)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        with self.server.lock:
            if bucket != BUCKET:
                self.refuse(404, self.NO_BUCKET)
            elif self.command == "PUT":
                self.put(key, body)
            elif self.command in ("DELETE", "POST"):
                self.delete(key, body)
            elif key:
                self.get(key)
            else:
                self.list()

    def refuse(self, status, code):
        self.reply(status, f"<Error><Code>{code}</Code></Error>".encode())

    def keep(self, key, body):
        blob = Blob(body, next(self.server.generations))
        self.server.blobs[key] = blob
        self.reply(200, headers={"etag": blob.etag})

    def get(self, key):
        blob = self.server.blobs.get(key)
        if blob is None:
            return self.refuse(404, "NoSuchKey")
        if self.headers.get("If-Match", blob.etag) != blob.etag:
            return self.refuse(412, "ConditionNotMet")
        headers = {"etag": blob.etag, "last-modified": DATE}
        if "Range" not in self.headers:
            return self.reply(200, blob.data, headers)
        if not blob.data:
            return self.refuse(416, "InvalidRange")
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        wanted = slice(int(first), int(last) + 1) if first else slice(-int(last), None)
        span = range(len(blob.data))[wanted]
        headers["content-range"] = f"bytes {span[0]}-{span[-1]}/{len(blob.data)}"
        return self.reply(206, blob.data[wanted], headers)

    def page(self, is_wanted, token):
        """The names, with a slash after a folder's, and the token for the next page."""
        prefix = self.query.get("prefix", "")
        names = {key for key in self.server.blobs if key.startswith(prefix) and is_wanted(key)}
        if "delimiter" in self.query:
            names = {re.match(f"{re.escape(prefix)}[^/]*/?", name)[0] for name in names}
        start = int(token or 0)
        stop = start + PAGE_KEYS
        return sorted(names)[start:stop], stop if stop < len(names) else None


class _Google(_Service):
    NO_BUCKET = "NoSuchBucket"

    def put(self, key, body):
        server = self.server
        if time.monotonic() < server.written_at.get(key, 0):
            server.throttled += 1
            self.refuse(429, "SlowDown")
        elif self.headers.get("x-goog-if-generation-match") == "0" and key in server.blobs:
            self.refuse(412, "PreconditionFailed")
        else:
            server.written_at[key] = time.monotonic() + server.write_interval
            self.keep(key, body)

    def delete(self, key, body):
        self.reply(204 if self.server.blobs.pop(key, None) else 404)

    def list(self):
        after = self.query.get("start-after", "")
        names, token = self.page(lambda key: key > after, self.query.get("continuation-token"))
        xml = f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
        for name in sorted(names, key=lambda name: name.endswith("/")):
            if name.endswith("/"):
                xml += f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
            else:
                blob = self.server.blobs[name]
                xml += (
                    f"<Contents><Key>{escape(name)}</Key><Size>{len(blob.data)}</Size><ETag>"
                    f"{blob.etag}</ETag><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
                )
        self.reply(200, f"<ListBucketResult>{xml}</ListBucketResult>".encode())


class _Azure(_Service):
    NO_BUCKET = "ContainerNotFound"

    def put(self, key, body):
        if self.headers.get("If-None-Match") == "*" and key in self.server.blobs:
            self.refuse(409, "BlobAlreadyExists")
        else:
            self.keep(key, body)

    def delete(self, key, body):
        """obstore sends it as a batch of one."""
        path = re.search(rb"DELETE ([^\s?]+)", body)[1].decode()
        found = self.server.blobs.pop(unquote(path).removeprefix(f"/{BUCKET}/"), None)
        status = "202 Accepted" if found else "404 BlobNotFound"
        part = f"Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status}\r\n\r\n"
        reply = f"--reply\r\n{part}\r\n--reply--\r\n".encode()
        self.reply(202, reply, {"content-type": "multipart/mixed; boundary=reply"})

    def list(self):
        start = self.query.get("startFrom", "")
        names, token = self.page(lambda key: key >= start, self.query.get("marker"))
        xml = ""
        for name in names:
            if name.endswith("/"):
                xml += f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>"
            else:
                blob = self.server.blobs[name]
                xml += (
                    f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{DATE}"
                    f"</Last-Modified><Etag>{blob.generation}</Etag><Content-Length>"
                    f"{len(blob.data)}</Content-Length><Content-Type/></Properties></Blob>"
                )
        marker = f"<NextMarker>{token}</NextMarker>" if token else ""
        xml = f"<EnumerationResults><Blobs>{xml}</Blobs>{marker}</EnumerationResults>"
        self.reply(200, xml.encode())
