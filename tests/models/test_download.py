"""The real Hugging Face client against a hub on the loopback interface."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time

import huggingface_hub
import pytest
import requests
from huggingface_hub import constants
from huggingface_hub.utils import reset_sessions

from paddlenlp_asp import ASPError, load_pretrained
from paddlenlp_asp.errors import warn_once
from paddlenlp_asp.models.source import find_folder
from tests.workflows.support import assert_rejected, run

NAME = "team/tiny"
INDEX = "model.safetensors.index.json"
MODEL = {
    "config.json": "{}",
    "tokenizer.json": "vocabulary",
    "tokenizer_config.json": "settings",
    INDEX: json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}),
    "1.safetensors": "one",
    "2.safetensors": "two",
}
LIMITED = (429, {"Retry-After": "0"})
GATED = (401, {"X-Error-Code": "GatedRepo"})
NO_MODEL = (401, {"X-Error-Code": "RepoNotFound"})


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, request = self.server, f"{self.command} {self.path}"
        hub.requests.append(request)
        if hub.fault and hub.where in request and hub.times:
            hub.times -= 1
            (status, headers), text = hub.fault, ""
        elif self.path.startswith("/api/"):
            status, headers = 200, {}
            siblings = [{"rfilename": file} for file in hub.files]
            text = json.dumps({"id": NAME, "sha": hub.commit, "siblings": siblings})
        else:
            status, text = 200, hub.files[self.path.split("/", 5)[-1]]
            headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(text.encode()).hexdigest()}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(text)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class Hub(http.server.ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = MODEL | {"pytorch_model.bin": "another format", "onnx/config.json": "nested"}
        self.commit, self.fault = "a" * 40, None
        self.requests, self.waits, self.asked_of_paddlenlp = [], [], []

    def fail(self, fault, where="", times=-1):
        self.fault, self.where, self.times = fault, where, times

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    # The client reads HF_ENDPOINT and the like into these when it is imported.
    for name, value in {
        "ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template)
    send = requests.Session.send

    def send_to_loopback(session, request, **options):
        assert request.url.startswith(hub.url)
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", send_to_loopback)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(time, "sleep", hub.waits.append)
    monkeypatch.setattr(
        "paddlenlp_asp.patches.hub.knows", lambda name: hub.asked_of_paddlenlp.append(name) or True
    )
    warn_once.cache_clear()
    reset_sessions()
    yield hub
    hub.stop()
    reset_sessions()


@pytest.fixture(params=["limited", "unreachable", "offline"])
def cut_off(request, hub, monkeypatch):
    def cut():
        if request.param == "limited":
            hub.fail(LIMITED)
        elif request.param == "unreachable":
            hub.stop()
        else:
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            reset_sessions()

    return cut


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_each_file_is_downloaded_once(hub, log):
    assert "1.safetensors" not in contents(find_folder(NAME, weights=False))
    for _ in range(2):
        folder = find_folder(NAME)
    assert contents(folder) == MODEL
    assert sum(request.startswith(f"GET /{NAME}") for request in hub.requests) == len(MODEL)
    assert not [record for record in log.records if record.name == "PaddleNLP"]
    assert huggingface_hub.snapshot_download(NAME, local_files_only=True) == str(folder)
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_only_a_real_download_shows_progress(hub, capsys):
    find_folder(NAME)
    assert "Fetching 2 files" in capsys.readouterr().err
    find_folder(NAME)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("where", ["/api/", "/resolve/", "2.safetensors"])
@pytest.mark.parametrize(
    ("fault", "token", "message"),
    [
        (GATED, "", "'team/tiny'.* a gated model. Accept its licence .* HF_TOKEN"),
        ((403, GATED[1]), "hf_test", "gated model"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "hf_test", "your token"),
        ((403, {}), "hf_test", "rejected your token"),
    ],
)
def test_a_rejection_says_what_to_do(fault, token, message, where, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.fail(fault, where)
    with pytest.raises(ASPError, match=message):
        find_folder(NAME)
    assert not hub.asked_of_paddlenlp and not hub.waits


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("where", ["/api/", "tokenizer.json", f"GET /{NAME}/resolve/{'a' * 40}/2."])
def test_a_busy_hub_is_named_and_a_second_call_finishes(status, where, hub):
    hub.fail((status, LIMITED[1]), where)
    with pytest.raises(ASPError, match=f"'team/tiny'.*HTTP {status}.*Try again later"):
        find_folder(NAME)
    hub.times = 0
    assert contents(find_folder(NAME)) == MODEL
    assert not hub.asked_of_paddlenlp


@pytest.mark.parametrize("cached_by", [find_folder, huggingface_hub.snapshot_download])
def test_a_complete_cached_model_loads_at_once(cached_by, hub, cut_off):
    hub.files = MODEL
    cached_by(NAME)
    cut_off()
    assert contents(find_folder(NAME)) == MODEL
    assert not hub.waits


def test_a_model_that_has_no_tokenizer_is_complete(hub, cut_off):
    hub.files = {"config.json": "{}", "model.safetensors": "all"}
    folder = find_folder(NAME)
    cut_off()
    assert find_folder(NAME) == folder
    assert not hub.waits


@pytest.mark.parametrize("lost", ["*.safetensors", "2.safetensors"])
def test_part_of_a_model_is_not_taken_for_all_of_it(lost, hub, cut_off):
    for path in find_folder(NAME).glob(lost):
        path.unlink()
    cut_off()
    with pytest.raises(ASPError, match=r"limiting requests|only a part"):
        find_folder(NAME)
    assert not hub.asked_of_paddlenlp


@pytest.mark.parametrize("cause", ["has no such model", "cannot be reached"])
def test_a_change_of_hub_is_announced_once(cause, hub, log):
    hub.fail(NO_MODEL) if cause == "has no such model" else hub.stop()
    assert find_folder(NAME) is find_folder(NAME, weights=False) is None
    (record,) = [record for record in log.records if record.name == "PaddleNLP"]
    assert record.levelname == "WARNING"
    assert f"Hugging Face {cause}" in record.message and "PaddleNLP's hub" in record.message
    with pytest.raises(ASPError, match=f"is not a folder.*{cause}"):
        find_folder(NAME, paddle_hub=False)


def test_a_local_error_does_not_change_the_hub(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the cache should be")
    with pytest.raises(ASPError, match=r"Cannot download 'team/tiny' to .*Not a directory"):
        find_folder(NAME)
    assert not hub.asked_of_paddlenlp


def test_it_needs_no_paddle_and_imports_no_client_for_a_folder(hub, tmp_path):
    script = f"""
import sys
from paddlenlp_asp.models.source import find_folder
find_folder(".")
assert not {{"huggingface_hub", "requests"}} & set(sys.modules)
find_folder({NAME!r}, paddle_hub=False)
assert "paddle" not in sys.modules
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_side_files_come_along(hub):
    hub.files |= {"README.md": "card", "1_Pooling/config.json": "pooling", "model.onnx": "graph"}
    folder = find_folder(NAME)
    assert [(folder / name).read_text() for name in ("README.md", "1_Pooling/config.json")] == [
        "card",
        "pooling",
    ]
    assert not any("onnx" in request for request in hub.requests)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma3"}, "'gemma3' cannot be imported"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias=True"),
    ],
)
def test_what_cannot_be_computed_is_rejected_before_its_weights_are_downloaded(
    config, message, hub, tmp_path, capsys
):
    hub.files["config.json"] = json.dumps(config | {"transformers_version": "5.0.0"})
    with pytest.raises(ASPError, match=message):
        load_pretrained(NAME)
    for words in (["prune", "--method=magnitude"], ["export", "--format", "hf"]):
        assert_rejected(run(capsys, *words, NAME, "--output_dir", tmp_path / "out"), message)
    assert not any(request.endswith(".safetensors") for request in hub.requests)
