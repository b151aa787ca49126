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
import huggingface_hub
import pytest

from hrope_hf.data import has_splits, load_corpus, load_held_out

TEXTS = [f"Page {number}." for number in range(400)]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Mock()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets, "load_dataset", hub.load_dataset)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", hub.dataset_info)
    return hub


@pytest.mark.parametrize(
    ("source", "config"),
    [("org/wiki:raw-v1", None), ("org/wiki", "raw-v1"), ("hf://datasets/org/wiki:raw-v1", None)],
)
def test_a_config_and_a_split(hub, source, config):
    hub.load_dataset.return_value = {"train": ["A."], "validation": ["B."]}
    assert load_corpus(source, "validation", config=config).to_dict() == {
        "id": ["validation#0"],
        "text": ["B."],
    }
    hub.load_dataset.assert_called_once_with("org/wiki", "raw-v1", streaming=False)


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


def test_an_unreachable_hub_is_asked_once(hub):
    hub.dataset_info.side_effect = TimeoutError
    with pytest.raises(FileNotFoundError, match=r"not a local file or folder.*HF_HUB_OFFLINE=1"):
        load_corpus("data/corpus")
    assert len(hub.mock_calls) == 1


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
    """Serves the one dataset org/set."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = path.rpartition("/")[2]
        if "/org/set" not in path:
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
import json, datasets
from hrope_hf.data import load_held_out

datasets.config.USE_PARQUET_EXPORT = False  # it lives on another host
def attempt(source, streaming):
    try:
        return list(load_held_out(source, streaming=streaming)["text"])
    except (ValueError, OSError) as error:
        return str(error)
sources = ["org/set:web", "org/set:wiki", "org/set", "org/typo"]
print(json.dumps([[attempt(source, streaming) for source in sources] for streaming in (True, False)]))
"""


@pytest.mark.slow
def test_the_real_client_against_a_stand_in(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as server:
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
    streamed, downloaded = json.loads(run.stdout)
    for web, wiki, no_config, typo in (streamed, downloaded):
        assert web == list(load_held_out(TEXTS)["text"])
        assert wiki == ["= A =\n\nOne .", "= B =\n\nTwo ."]
        assert "org/set:CONFIG" in no_config
        assert "not a local file or folder, and the Hub has no such dataset" in typo
