"""A small Hugging Face hub on the loopback address, with the few routes that downloads and uploads use."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}  # By id, then by file name.
        self.refusals = {}  # By id, a status and the hub's code for the error.


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?(.*)", path).groups()
        if name in self.server.refusals or name not in self.server.models:
            status, code = self.server.refusals.get(name, (404, "RepoNotFound"))
            return self.reply({}, status, {"X-Error-Code": code} if code else {})
        files = self.server.models[name]
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if rest.startswith("tree/"):
            return self.reply([{"type": "file", "path": f, "size": len(files[f]), "oid": tags[f]} for f in files])
        if not rest.startswith("resolve/"):
            return self.reply({"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]})
        file = rest.split("/", 2)[2]
        if file not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        return self.reply(files[file], headers={"X-Repo-Commit": COMMIT, "ETag": f'"{tags[file]}"'})

    do_HEAD = do_GET

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            self.server.models.setdefault(name, {})
            return self.reply({"url": f"{self.server.url}/{name}"})
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/.*", path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [{**each, "uploadMode": "regular", "shouldIgnore": False} for each in files]})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.models[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        return self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})


@contextmanager
def mock_hub(monkeypatch, cache):
    """Every call of the hub client goes to the mock, with no token of the user's, and caches in `cache`."""
    from huggingface_hub import constants, hf_api
    from transformers.utils import hub as their_hub

    their_hub.hf_api()  # Made now, so that it has the real address again afterwards.
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        for name, value in {**settings, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        # transformers keeps a client of its own, which an earlier test may have made with the real address.
        monkeypatch.setattr(their_hub.hf_api(), "endpoint", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_mock")
        try:
            yield hub
        finally:
            hub.shutdown()
