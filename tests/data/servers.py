"""A web server and imitations of three stores, all on this machine."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Files(BaseHTTPRequestHandler):
    """Serves `server.folder`. It promises all that is asked for, but hangs up after `server.limit(n)` bytes.

    `server.intercept(handler)` may answer in its place, and then returns True.
    """

    def do_GET(self):
        if not self.server.intercept(self):
            self.answer(unquote(urlsplit(self.path).path)[1:])

    def answer(self, name):
        server, file = self.server, self.server.folder / name
        if file.parent.name == "signed" and not self.path.endswith("?key=1"):
            return self.send_error(403)
        if not file.is_file():
            return self.send_error(404)
        server.requests += 1
        if (limit := server.limit(server.requests)) is None:
            return self.send_error(503)
        data = whole = file.read_bytes()
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        self.send_response(206 if wanted else 200)
        if wanted:
            start = int(wanted[1])
            data = whole[start : int(wanted[2] or len(whole)) + 1]
            self.send_header("Content-Range", f"bytes {start}-{start + len(data) - 1}/{len(whole)}")
        if server.etags:
            self.send_header("ETag", version(file))
        if server.date:
            self.send_header("Last-Modified", server.date)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        server.sent += len(data[:limit])
        return self.wfile.write(data[:limit])

    def send_json(self, value, status=200):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Hub(Files):
    """The part of the Hub's interface that `HfFileSystem` reads with. The repository is me/data."""

    def answer(self, name):
        folder = self.server.folder
        if self.headers["Authorization"] != "Bearer hf_SECRET":
            return self.send_json({"error": "Invalid credentials in Authorization header"}, 401)
        if found := re.fullmatch(r"datasets/me/data/resolve/\w+/(.*)", name):
            return super().answer(found[1])
        if re.fullmatch(r"api/datasets/me/data(/revision/\w+)?", name):
            return self.send_json({"id": "me/data"})
        found = re.fullmatch(r"api/datasets/me/data/tree/\w+/?(.*)", name)
        if not found or not (folder / found[1]).is_dir():
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound" if found else "RepoNotFound")
            return self.end_headers()
        paths = (folder / found[1]).glob("**/*" if "recursive=true" in self.path.lower() else "*")
        return self.send_json([self.entry(path) for path in sorted(paths)])

    def entry(self, path):
        kind, oid = ("file", version(path)) if path.is_file() else ("directory", "0")
        name = path.relative_to(self.server.folder).as_posix()
        return {"type": kind, "path": name, "oid": oid, "size": path.stat().st_size}


class Google(Files):
    """The part of Cloud Storage's JSON interface that gcsfs reads with. Every bucket but "data" is denied."""

    def answer(self, name):
        folder, query = self.server.folder, parse_qs(urlsplit(self.path).query)
        download, bucket, key = re.fullmatch(r"(download/)?storage/v1/b/([^/]+)/?o?/?(.*)", name).groups()
        if bucket != "data":
            return self.send_json({"error": {"code": 403, "message": "The caller has no access"}}, 403)
        if download:
            return super().answer(key)
        if key:
            file = folder / key
            return self.send_json(self.entry(file)) if file.is_file() else self.send_json({}, 404)
        prefix = query.get("prefix", [""])[0]
        files = [self.entry(path) for path in sorted(folder.rglob("*")) if path.is_file()]
        below = {file["name"][len(prefix) :]: file for file in files if file["name"].startswith(prefix)}
        deeper = {rest for rest in below if "/" in rest and "delimiter" in query}
        prefixes = sorted({prefix + rest.partition("/")[0] + "/" for rest in deeper})
        items = [file for rest, file in below.items() if rest not in deeper]
        return self.send_json({"kind": "storage#objects", "items": items, "prefixes": prefixes})

    def entry(self, path):
        name, generation = path.relative_to(self.server.folder).as_posix(), str(int(version(path)[:12], 16))
        return {
            "kind": "storage#object",
            "name": name,
            "size": str(path.stat().st_size),
            "generation": generation,
        }


def version(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up once they have what they need."""


@contextmanager
def serving(server):
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def file_server(folder, handler=Files):
    server = Server(("127.0.0.1", 0), handler)
    server.folder, server.ranges, server.etags, server.date = folder, True, True, None
    server.requests = server.sent = 0
    server.limit, server.intercept = lambda _: 1 << 30, lambda _: False
    return serving(server)


def s3_server():
    """moto's S3. It denies the bucket "denied", and cuts every `server.drop_every`-th download in half."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    moto, lock = create_backend_app("s3"), threading.Lock()

    def app(environ, start_response):
        signed = "X-Amz-Signature" in environ["QUERY_STRING"]
        with lock:
            server.signed += signed
        if environ["PATH_INFO"].startswith("/denied") or (signed and server.refuse_signed):
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        with lock:
            body = b"".join(moto(environ, start_response))
            if "HTTP_RANGE" in environ:
                server.requests += 1
                if server.drop_every and server.requests % server.drop_every == 0:
                    server.dropped += 1
                    return [body[: len(body) // 2]]  # the server closes each connection after its response
        return [body]

    class Quiet(WSGIRequestHandler):
        def log(self, *_):
            pass

    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
    server.requests = server.dropped = server.drop_every = server.signed = 0
    server.refuse_signed = False
    return serving(server)
