import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cafm.data import remote


class Handler(BaseHTTPRequestHandler):
    """Promises the whole file, then hangs up after `server.limit(request number)` bytes.

    `server.intercept(handler)` may answer in its place, and then returns True.
    """

    def do_GET(self):
        server, file = self.server, self.server.folder / self.path[1:].partition("?")[0]
        if server.intercept(self):
            return None
        if file.parent.name == "signed" and not self.path.endswith("?key=1"):
            return self.send_error(403)
        if not file.is_file():
            return self.send_error(404)
        server.requests += 1
        if (limit := server.limit(server.requests)) is None:
            return self.send_error(503)
        data, wanted = file.read_bytes(), server.ranges and self.headers["Range"]
        data = data[int(wanted[6:-1]) :] if wanted else data
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data[:limit])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES_S", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.url = tmp_path, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.ranges, server.limit = 0, True, lambda _: 1 << 30
        server.intercept = lambda _: False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
