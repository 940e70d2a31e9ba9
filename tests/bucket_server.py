"""The subset of Cloud Storage's JSON API that gcsfs uses, on 127.0.0.1, with latency and injected faults."""

import collections
import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

# An HTTP status, a connection closed before the request takes effect, or one closed during the response.
FAULTS = (403, 429, 503, "reset", "truncated")


class BucketServer(ThreadingHTTPServer):
    """Serves gs://bucket. `choose_fault(operation, name)` returns one of FAULTS, or None."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.requests, self.fault_counts = {}, [], collections.Counter()
        self.latency_seconds, self.choose_fault = 0.0, lambda operation, name: None

    def upload_directory(self, directory, prefix):
        for path in Path(directory).rglob("*"):
            if path.is_file():
                self.objects[f"{prefix}/{path.relative_to(directory)}"] = path.read_bytes()

    def download_objects(self, directory):
        for name, content in self.objects.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(content)

    def handle_error(self, request, client_address):
        """gcsfs cancels requests that it no longer needs, which breaks their connections."""


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle_request(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition("/o/")[2])
        if self.command == "POST":
            operation, (name, body) = "upload", parse_multipart(body)
        elif self.command == "DELETE":
            operation = "delete"
        elif name:
            operation = "download" if query.get("alt") == "media" else "metadata"
        else:
            operation, name = "list", query.get("prefix", "")
        self.server.requests.append((operation, name))
        time.sleep(self.server.latency_seconds)
        if fault := self.server.choose_fault(operation, name):
            self.server.fault_counts[fault] += 1
        self.close_connection = fault in ("reset", "truncated")
        if isinstance(fault, int):
            self.send_content(fault, {"error": {"code": fault, "message": f"Injected fault {fault}"}})
        elif fault != "reset":
            self.send_content(*self.apply_operation(operation, name, body, query))

    do_GET = do_POST = do_DELETE = handle_request

    def apply_operation(self, operation, name, body, query):
        objects = self.server.objects
        if operation == "list":
            return 200, list_objects(objects.copy(), name, query.get("delimiter"))
        if operation == "upload":
            objects[name] = body
        content = objects.pop(name, None) if operation == "delete" else objects.get(name)
        if content is None:
            return 404, {"error": {"code": 404, "message": "No such object"}}
        return 200, content if operation == "download" else describe_object(name, content)

    def send_content(self, status, content):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if self.close_connection else body)

    def log_message(self, *args):
        pass


def parse_multipart(body):
    boundary = body.partition(b"\n")[0]
    metadata, content = (part.partition(b"\n\n")[2][:-1] for part in body.split(boundary)[1:3])
    return json.loads(metadata)["name"], content


def describe_object(name, content):
    return {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(content))}


def list_objects(objects, prefix, delimiter):
    items, prefixes = [], set()
    for name in sorted(name for name in objects if name.startswith(prefix)):
        child, separator, _ = name.removeprefix(prefix).partition("/")
        if delimiter and separator:
            prefixes.add(f"{prefix}{child}/")
        else:
            items.append(describe_object(name, objects[name]))
    return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}
