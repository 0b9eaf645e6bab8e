"""A web server on loopback that records requests, and answers as a test tells it to."""

import gzip
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def lines(self):
        return gzip.decompress(self.body).decode().split("\n")

    def forward(self, url):
        try:
            response = urllib.request.urlopen(urllib.request.Request(url + self.path, self.body or None, self.headers))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, {"X-Influxdb-Version": response.headers["X-Influxdb-Version"]}, response.read()


@contextmanager
def webserver(answer=lambda _: (200, {}, b"")):
    """Yields the URL and the list of requests. `answer` returns a status, headers and a body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(
                request := Request(
                    self.path, dict(self.headers), self.rfile.read(int(self.headers["Content-Length"] or 0))
                )
            )
            status, headers, body = answer(request)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
