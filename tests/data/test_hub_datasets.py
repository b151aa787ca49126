"""Hub datasets: mocked for the quick tests, and served on loopback to the real client in the slow one."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import datasets
import pytest

from hrope_hf.data import has_splits, load_corpus, load_held_out

TEXTS = [f"Page {number}." for number in range(400)]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Mock()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", hub.load_dataset)
    return hub


@pytest.mark.parametrize(
    ("source", "config", "revision"),
    [
        ("org/wiki:raw-v1", None, None),
        ("org/wiki", "raw-v1", None),
        ("hf://datasets/org/wiki:raw-v1", None, None),
        ("org/wiki@v1.json:raw-v1", None, "v1.json"),
        ("org/wiki:raw-v1@refs/pr/3", None, "refs/pr/3"),
    ],
)
def test_a_config_a_revision_and_a_split(hub, source, config, revision):
    hub.load_dataset.return_value = {"train": ["A."], "validation": ["B."]}
    assert load_corpus(source, "validation", config=config).to_dict() == {
        "id": ["validation#0"],
        "text": ["B."],
    }
    hub.load_dataset.assert_called_once_with("org/wiki", "raw-v1", revision=revision, streaming=False)


def test_an_endless_train_only_stream_has_a_held_out_split(hub):
    def pages():
        return ({"text": f"Page {number}."} for number in count())

    hub.load_dataset.return_value = {"train": datasets.IterableDataset.from_generator(pages)}
    held_out = list(load_held_out("org/web", streaming=True, max_documents=20)["text"])
    train = list(load_corpus("org/web", "train", streaming=True, max_documents=300)["text"])
    assert held_out == list(load_corpus(TEXTS, "validation")["text"])[:20]
    assert train == list(load_corpus(TEXTS, "train")["text"])[:300]
    assert has_splits("org/web", streaming=True)


@pytest.mark.parametrize(
    "source",
    ["corpus", "", "a/b.jsonl", "./a/b", "a/b/c", "here/corpus", "*.txt", "A text, not a path. " * 99],
)
def test_a_missing_path_never_reaches_the_hub(hub, tmp_path, source):
    (tmp_path / "here").mkdir()
    with pytest.raises(FileNotFoundError, match=r"No such file or folder|No file matches"):
        load_corpus(source)
    assert not hub.mock_calls


def test_a_failure_allows_for_a_mistyped_path(hub):
    hub.load_dataset.side_effect = TimeoutError("timed out")
    with pytest.raises(FileNotFoundError, match=r"not a local file or folder.*timed out"):
        load_corpus("data/corpus")


COMMIT = "a" * 40
CARD = """---
configs:
- config_name: web
  data_files: [{split: train, path: web.jsonl}]
- config_name: wiki
  data_files: [{split: validation, path: wiki.jsonl}]
---
"""
WIKI = ["", " = A = \n", "", " One . \n", "", " = B = \n", "", " Two . \n"]
FILES = {
    "README.md": CARD.encode(),
    "web.jsonl": "\n".join(json.dumps({"text": text}) for text in TEXTS).encode(),
    "wiki.jsonl": "\n".join(json.dumps({"text": text}) for text in WIKI).encode(),
}
TREE = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in FILES.items()]


class DatasetHub(BaseHTTPRequestHandler):
    """Serves the one dataset org/set, until it is told to be busy."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = path.rpartition("/")[2]
        self.server.is_busy |= path == "/busy"
        if self.server.is_busy:
            self.reply(429, b"", {})
        elif "/org/set" not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and name in FILES:
            data = FILES[name]
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            part = data[int(first) : int(last) + 1 if last else None]
            self.reply(
                206 if "Range" in self.headers else 200, part, {"ETag": hashlib.sha1(data).hexdigest()}
            )
        elif "/tree/" in path and name in ("main", COMMIT):
            self.reply(200, json.dumps(TREE).encode(), {})
        elif "/resolve/" in path or "/tree/" in path:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            self.reply(200, json.dumps({"id": "org/set", "sha": COMMIT}).encode(), {})

    do_HEAD = do_GET

    def do_POST(self):  # paths-info
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.reply(200, json.dumps([entry for entry in TREE if entry["path"] in asked]).encode(), {})

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


CLIENT = """
import json, os, time, urllib.request, contextlib, datasets
from hrope_hf.data import load_held_out

datasets.config.USE_PARQUET_EXPORT = False  # it lives on another host
def attempt(source, streaming):
    try:
        return list(load_held_out(source, streaming=streaming)["text"])
    except (ValueError, OSError) as error:
        return str(error)
sources = ["org/set:web", "org/set:wiki", "org/set", "org/typo"]
results = [[attempt(source, streaming) for source in sources] for streaming in (True, False)]
tagged = attempt("org/set@v1:wiki", False)
with contextlib.suppress(OSError):
    urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/busy")
time.sleep = lambda seconds: None  # between retries
cached = [attempt(f"org/set{revision}:wiki", False) for revision in ("", "@v1", "@v2", "@" + "b" * 40)]
print(json.dumps([*results, [tagged, *cached]]))
"""


@pytest.mark.slow
def test_the_real_client_against_a_stand_in(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as server:
        server.is_busy = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
        }
        run = subprocess.run(
            [sys.executable, "-c", CLIENT], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        server.shutdown()
    assert run.returncode == 0, run.stderr
    streamed, downloaded, (tagged, cached, cached_tag, *others) = json.loads(run.stdout)
    for web, wiki, no_config, typo in (streamed, downloaded):
        assert web == list(load_held_out(TEXTS)["text"])
        assert wiki == ["= A =\n\nOne .", "= B =\n\nTwo ."]
        assert "org/set:CONFIG" in no_config
        assert "not a local file or folder" in typo and "doesn't exist on the Hub" in typo
    assert tagged == cached == cached_tag == wiki
    assert all(f"copy of 'org/set' is of the commit {COMMIT}" in other for other in others)
