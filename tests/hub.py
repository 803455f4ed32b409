"""A stand-in for the Hub on the loopback address: enough to create, commit to and download a repository."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body), "X_Repo_Commit": COMMIT}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body, path, hub = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path, self.server
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            hub.repositories.setdefault(name, {})
            hub.private[name] = request.get("private") or request.get("visibility") == "private"
            return self.reply({"url": f"{hub.url}/{name}"})
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        if found := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    hub.repositories[found[1]][entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
                elif entry["key"] == "deletedFile":
                    del hub.repositories[found[1]][entry["value"]["path"]]
            return self.reply({"commitUrl": f"{hub.url}/{found[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.reply({})

    def do_GET(self):
        path, repositories = unquote(urlsplit(self.path).path), self.server.repositories
        if found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
            if (contents := repositories.get(found[1], {}).get(found[2])) is not None:
                return self.reply(contents, ETag=f'"{hashlib.sha1(contents).hexdigest()}"')
            return self.reply({}, 404, X_Error_Code="EntryNotFound" if found[1] in repositories else "RepoNotFound")
        if (found := re.match(r"/api/models/([^/]+/[^/]+)(/tree)?", path)) and found[1] in repositories:
            files = [{"rfilename": name} for name in repositories[found[1]]]
            tree = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in repositories[found[1]]]
            return self.reply(tree if found[2] else {"id": found[1], "sha": COMMIT, "siblings": files})
        return self.reply({}, 404, X_Error_Code="RepoNotFound")

    do_HEAD = do_GET


class StandInHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories, self.private, self.url = {}, {}, f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": "hf_stand_in"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
