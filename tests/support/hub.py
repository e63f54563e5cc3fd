"""A stand-in for the Hugging Face hub on loopback, which huggingface_hub is pointed at."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

GATED = object()


class Hub:
    def __init__(self):
        self.repos = {}  # id -> revision -> (commit, folder)
        self.is_mirror = False  # serves no listing, and does not say why it has no file
        self.is_down = False
        self.dropped = None  # the id and the name of a file whose connection is always cut
        self.after_download = lambda repo_id: None
        self.downloads = []
        self.listings = 0

    def publish(self, repo_id, folder, branch="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.repos.setdefault(repo_id, {}).update(dict.fromkeys([branch, commit], (commit, folder)))
        return commit

    def weight_downloads(self):
        return [name for name in self.downloads if name.endswith(".safetensors")]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        if hub.is_down:
            return self.reply(503)
        if not any(part in path for part in ("/resolve/", "/tree/")):
            return self.reply(404)
        owner, name, action, revision, *file = path.removeprefix("/api/models")[1:].split("/")
        repo_id = f"{owner}/{name}"
        if (repo := hub.repos.get(repo_id)) is None:
            return self.refuse(404, "RepoNotFound")
        if repo is GATED:
            return self.refuse(401, "GatedRepo")
        if revision not in repo:
            return self.refuse(404, "RevisionNotFound")
        commit, folder = repo[revision]
        if action == "tree":
            return self.list_files(folder)
        return self.send_file(repo_id, commit, folder, "/".join(file))

    do_HEAD = do_GET

    def send_file(self, repo_id, commit, folder, name):
        hub = self.server.hub
        if not (folder / name).is_file():
            return self.refuse(404, "EntryNotFound")
        body = (folder / name).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        if self.command == "GET":
            hub.downloads.append(name)
            hub.after_download(repo_id)
        return self.reply(200, headers, body, cut=hub.dropped == (repo_id, name))

    def list_files(self, folder):
        self.server.hub.listings += 1
        if self.server.hub.is_mirror:
            return self.reply(404)
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
        return self.reply(200, body=json.dumps(entries).encode())

    def refuse(self, status, code):
        self.reply(status, {} if self.server.hub.is_mirror else {"X-Error-Code": code})

    def reply(self, status, headers=(), body=b"", cut=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET" and not cut:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.hub = Hub()
        server.request_queue_size = 64  # downloads start side by side
        server.server_bind()
        server.server_activate()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        server.hub.environment = {  # the same, for another process
            "HF_ENDPOINT": endpoint,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            thread.join()
