"""As much of wandb's server as a run needs, on loopback. It can hang or fail."""

import contextlib
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_FIXED_ANSWERS = {
    "Viewer": {"viewer": {"id": "someone", "entity": "lab"}},
    "ServerFeaturesQuery": {"serverInfo": {"features": []}},
    "ArtifactType": {"project": None},
    "CreateRunFiles": {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}},
}
_ARTIFACT = {
    "artifactSequence": {
        "__typename": "ArtifactSequence",
        "name": "base",
        "project": {"id": "1", "internalId": "1", "name": "tokenmill", "entity": {"name": "lab"}},
    },
    "artifactType": {"name": "model"},
    "state": "COMMITTED",
    "createdAt": "2026-01-01T00:00:00",
    "tags": [],
    "ttlIsInherited": False,
    **dict.fromkeys(["versionIndex", "ttlDurationSeconds", "size", "fileCount"], 0),
    **dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"]),
}


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.outage, self.refused, self.closing = None, 0, threading.Event()
        self.configs, self.history, self.summaries = {}, {}, {}  # by run id
        self.created, self.used, self.bodies = [], [], []

    def steps(self, run):
        return [row["step"] for row in self.history.get(run, {}).values() if "loss" in row]

    def stream(self, run, files):
        if lines := files.get("wandb-history.jsonl"):
            rows = enumerate(map(json.loads, lines["content"]), lines["offset"])
            self.history.setdefault(run, {}).update(rows)
        if summary := files.get("wandb-summary.json"):
            self.summaries[run] = summary["content"][-1]

    def query(self, name, given):
        project = {"name": "tokenmill", "entity": {"name": "lab"}}
        if name == "UpsertBucket":
            run = given["name"]
            self.configs.setdefault(run, {}).update(json.loads(given.get("config") or "{}"))
            return {"upsertBucket": {"bucket": {"id": run, "name": run, "project": project}}}
        if name == "RunResumeStatus":
            run = given["name"]
            rows = list(self.history.get(run, {}).values())
            known = {
                "id": run,
                "name": run,
                "config": json.dumps(self.configs.get(run, {})),
                "summaryMetrics": self.summaries.get(run, "{}"),
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
                "eventsTail": "[]",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": known if run in self.configs else None}}
        if name == "CreateArtifact":
            self.created.append(made := given["input"])
            found = {"id": made["digest"], "state": "COMMITTED", "artifactSequence": {}}
            return {"createArtifact": {"artifact": found}}
        if name == "UseArtifact":
            self.used.append(given["input"])
        if name == "ArtifactByID":
            return {"artifact": _ARTIFACT | {"id": given["id"], "digest": given["id"]}}
        return _FIXED_ANSWERS.get(name, {})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if server.outage:
            server.refused += 1
            if server.outage == "hanging":
                server.closing.wait()
            with contextlib.suppress(OSError):
                self.send_error(503)
            return
        server.bodies.append(body := gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        asked, reply = json.loads(body), {}
        if self.path.endswith("/file_stream"):
            server.stream(self.path.split("/")[-2], asked.get("files", {}))
        else:
            name = re.search(r"(?:query|mutation)\s+(\w+)", asked["query"])[1]
            reply = {"data": server.query(name, asked.get("variables") or {})}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def wandb_server():
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
