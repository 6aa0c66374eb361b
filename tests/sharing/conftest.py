"""A server on loopback that stands in for the Hub and for W&B, and stores for the trackers."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest


class MockServer(ThreadingHTTPServer):
    """Answers downloads as the Hub does. It has nothing else."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: ``{repository: {revision: {file's name: content}}}``. A gated repository is None.
        self.repositories = {}
        self.requests = []


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        status, headers, content = self._answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_POST = do_HEAD

    def _answer(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        if repository not in self.server.repositories:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revisions = self.server.repositories[repository]
        if revisions is None:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if revision not in revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = {"X-Repo-Commit": hashlib.sha1(repr(revisions[revision]).encode()).hexdigest()}
        if name not in revisions[revision]:
            return 404, commit | {"X-Error-Code": "EntryNotFound"}, b""
        content = revisions[revision][name]
        return 200, commit | {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    """The Hub's client reads its variables once, so this sets what it has made of them."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return server


@pytest.fixture(autouse=True)
def in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def offline_wandb(server, monkeypatch, tmp_path):
    """W&B with no login and no settings of the user's. All of its addresses are the mock's."""
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(name, server.url)
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_PROJECT", "WANDB_ENTITY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    import wandb

    yield wandb
    wandb.teardown()
    assert server.requests == []


@pytest.fixture
def mlflow_store(monkeypatch, tmp_path):
    """A client of a store of plain files. The default one, in SQLite, takes seconds to set up."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    import mlflow

    return mlflow.MlflowClient()
