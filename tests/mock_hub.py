"""As much of the Hugging Face Hub as uploading and downloading a model need, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_made_up_for_this_test"
_COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_PUT(self):
        self.server.large_files[self.path.rpartition("/")[2]] = self._body()
        self._answer({})

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self._body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._answer({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or 'me'}/{request['name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, {})
            hub.visibility.setdefault(name, request.get("visibility"))
            return self._answer({"url": f"{hub.url}/{name}"}, status)
        if "/preupload/" in path:
            files = [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if file["size"] > 50_000 else "regular",
                    "shouldIgnore": False,
                }
                for file in json.loads(body)["files"]
            ]
            return self._answer({"files": files})
        if path.endswith("/objects/batch"):
            wanted = json.loads(body)["objects"]
            objects = [{**one, "actions": {"upload": {"href": f"{hub.url}/large/{one['oid']}"}}} for one in wanted]
            return self._answer({"objects": objects})
        if commit := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            return self._commit(commit[1], map(json.loads, body.splitlines()))
        return self._answer({}, 200 if path == "/api/validate-yaml" else 404)

    def _commit(self, name, lines):
        hub = self.server
        if hub.commit_status != 200:
            return self._answer({"error": "Not now"}, hub.commit_status)
        for line in lines:
            file = line["value"]
            if line["key"] != "header":
                is_large = line["key"] == "lfsFile"
                content = hub.large_files[file["oid"]] if is_large else base64.b64decode(file["content"])
                hub.repositories[name][file["path"]] = content
        return self._answer({"commitUrl": f"{hub.url}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT})

    def do_GET(self):
        asked = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/\w+/?(.*)", unquote(urlsplit(self.path).path))
        if not asked or (files := self.server.repositories.get(asked[1])) is None:
            return self._answer({"error": "Not found"}, 404)
        if asked[3] not in files if asked[2] == "resolve" else not self.server.lists_files:
            return self._answer({"error": "Not found"}, 404)
        hashes = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if asked[2] == "revision":
            return self._answer({"id": asked[1], "sha": _COMMIT})
        if asked[2] == "tree":
            return self._answer([{"type": "file", "path": p, "size": len(files[p]), "oid": hashes[p]} for p in files])
        return self._answer(files[asked[3]], ETag=f'"{hashes[asked[3]]}"', X_Repo_Commit=_COMMIT)

    do_HEAD = do_GET


@contextmanager
def mock_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.repositories, hub.visibility, hub.large_files, hub.commit_status = {}, {}, {}, 200
        hub.lists_files = True
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def environment(hub, home, token=TOKEN):
    """All of a process's variables. The client reads them as it is imported, so they need a new interpreter."""
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_XET": "1",  # The mock speaks Git LFS.
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **({"HF_TOKEN": token} if token else {}),
    }
