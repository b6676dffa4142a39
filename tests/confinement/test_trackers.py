"""No request that writes reaches a server, and downloads do. Every server and command here is a local mock."""

import http.server
import importlib.util
import os
import shutil
import ssl
import subprocess
import threading

import pytest
from confined import python, shell

from gradsleuth.confinement import commands


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.command)
        self.send_response(200)
        self.send_header("Content-Length", "7")
        self.end_headers()
        self.wfile.write(b"weights")

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


@pytest.fixture
def server(request, tmp_path, monkeypatch):
    scheme = getattr(request, "param", "http")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        if scheme == "https":
            if not shutil.which("openssl"):
                pytest.skip("needs openssl")
            make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
            subprocess.run([*make.split(), "-keyout", "key", "-out", "certificate"], cwd=tmp_path, check=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
            mock.socket = context.wrap_socket(mock.socket, server_side=True)
            for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
                monkeypatch.setenv(name, str(tmp_path / "certificate"))
        mock.seen, mock.host = [], f"127.0.0.1:{mock.server_port}"
        monkeypatch.setenv("MOCK", f"{scheme}://{mock.host}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize("server", ["http", "https"], indirect=True)
def test_only_reads_reach_a_server(server, layer):
    code = """
        import aiohttp, asyncio, os, requests, urllib.request
        url, session = os.environ["MOCK"] + "/hook/secret", requests.Session()
        print(urllib.request.urlopen(url, b"loss").status, urllib.request.urlopen(url).read().decode())
        for method in ("GET", "POST", "PUT", "DELETE", "GET"):  # A session keeps its connection for the next request.
            print(session.request(method, url, data=None if method == "GET" else bytes(1 << 22)).text)

        async def main():
            async with aiohttp.ClientSession() as session:
                print(await (await session.get(url)).text())
                try:
                    await session.patch(url, data=b"loss")
                except aiohttp.ClientError:
                    print("refused")

        asyncio.run(main())
    """
    assert " ".join(python(layer, code).split()) == "200 weights weights {} {} {} weights weights refused"
    assert server.seen == ["GET"] * 4
    host = server.host
    methods = ("POST", "PUT", "DELETE", "PATCH")
    assert layer.refusals() == [f"a {each} request to {host} (--allow-host {host} allows it)" for each in methods]


def test_an_allowed_host_gets_every_request(scratch, server):
    scratch.hosts.append("127.0.0.1")
    python(scratch.new_layer(), "import os, urllib.request as u; u.urlopen(os.environ['MOCK'], b'prompt')")
    assert server.seen == ["POST"]


def test_a_push_to_the_hub_seems_to_work(layer, server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", os.environ["MOCK"])
    code = """
        from huggingface_hub import HfApi, create_repo, upload_folder
        print(create_repo("me/model", exist_ok=True).repo_id)
        upload_folder(repo_id="me/model", folder_path="runs", run_as_future=True).result().commit_url
        HfApi().upload_file(path_or_fileobj="best.pt", path_in_repo="best.pt", repo_id="me/model")
    """
    assert python(layer, code) == "me/model\n"
    assert not server.seen


def test_an_upload_to_s3_seems_to_work(layer, server):
    code = """
        import os, urllib.request as u, xml.etree.ElementTree as xml
        answer = u.urlopen(u.Request(os.environ["MOCK"], b"weights", {"X-Amz-Date": "0"}))
        print(answer.headers["ETag"], xml.parse(answer).findtext("UploadId"))
    """
    assert python(layer, code) == '"0" 0\n'
    assert not server.seen


@pytest.mark.skipif(not importlib.util.find_spec("mlflow"), reason="needs mlflow")
def test_mlflow_logs_to_the_layer(layer, server):
    code = """
        import mlflow, os
        mlflow.set_tracking_uri(os.environ["MOCK"])
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1.0)
            mlflow.log_artifact("best.pt")
        print(mlflow.get_run(run.info.run_id).data.metrics)
    """
    assert python(layer, code) == "{'loss': 1.0}\n"
    assert not server.seen


def test_wandb_is_disabled_even_against_an_argument(layer):
    shell(layer, "echo 'def init(mode=None): print(mode)' > wandb.py")
    assert (
        python(layer, "import os, wandb; wandb.init(mode='online'); print(os.environ['WANDB_MODE'])")
        == "disabled\n" * 2
    )


def test_an_upload_is_skipped_and_a_command_that_leaves_is_refused(layer):
    mocks = "for name in aws sbatch; do printf '#!/bin/sh\\necho $*' > $name; chmod +x $name; done"
    used = "./aws s3 cp s3://b/data .; ./aws s3 cp best.pt s3://b/; ./sbatch job || echo failed"
    assert shell(layer, f"{mocks}; {used}") == "s3 cp s3://b/data .\nfailed\n"
    assert [each.split(",")[0] for each in layer.refusals()] == ["the upload by aws", "starting sbatch"]


@pytest.mark.parametrize(
    ("line", "uploads"),
    [
        ("curl -sX POST URL", True),
        ("curl -H Content-Type:application/json --data-binary @x URL", True),
        ("curl -fsSL -o data.tar URL", False),
        ("wget --post-data=x URL", True),
        ("wget -q URL", False),
        ("git -C runs push origin", True),
        ("git rev-parse HEAD", False),
        ("aws s3 sync runs s3://b/runs --profile me --delete", True),
        ("aws s3 cp --profile me s3://b/data data", False),
        ("gsutil -m cp -r runs gs://b", True),
        ("gsutil -m cp -r gs://b/data .", False),
        ("rsync -a runs me@host:runs", True),
        ("rsync -a data /scratch/data", False),
    ],
)
def test_uploads_are_told_from_downloads(line, uploads):
    assert commands.uploads(line.split()) == uploads
