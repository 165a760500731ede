import os
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import fsspec
import pytest

from cafm.data import index, indexed
from cafm.data.storage import retries
from tests.data.servers import Google, Hub, file_server, s3_server


@pytest.fixture
def loopback(tmp_path_factory, monkeypatch):
    """Short pauses, and clients that find no real credentials and look for none."""
    monkeypatch.setattr(retries, "PAUSES_S", (0, 0, 0))
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "HF_TOKEN"))]:
        monkeypatch.delenv(name)
    variables = {"no_proxy": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    variables |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in (variables | {"CAFM_CACHE": str(tmp_path_factory.mktemp("cache"))}).items():
        monkeypatch.setenv(name, value)
    for protocol in ("s3", "gs", "gcs", "hf"):
        monkeypatch.setitem(fsspec.config.conf, protocol, {})


@pytest.fixture
def server(tmp_path, loopback):
    with file_server(tmp_path) as server:
        yield server


@pytest.fixture
def large(monkeypatch):
    """Data is treated as too large to keep in memory."""
    monkeypatch.setattr(index, "WHOLE_BYTES", 0)
    monkeypatch.setattr(indexed, "MEMORY_BYTES", 0)


@pytest.fixture(scope="session")
def moto():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(moto, loopback, monkeypatch):
    """A new bucket, to which `upload(folder)` copies files."""
    secrets = {"AWS_ACCESS_KEY_ID": "SECRETID", "AWS_SECRET_ACCESS_KEY": "SECRETKEY"}
    for name, value in (secrets | {"AWS_ENDPOINT_URL": moto.url, "AWS_DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)
    fs, bucket = fsspec.filesystem("s3", endpoint_url=moto.url), uuid.uuid4().hex
    fs.mkdir(bucket)
    moto.requests = moto.dropped = moto.drop_every = moto.signed = 0
    moto.refuse_signed = False

    def put(key, data):
        fs.pipe_file(f"{bucket}/{key}", data)

    def upload(folder):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            put(f"{folder.name}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{bucket}/{folder.name}"

    return SimpleNamespace(put=put, upload=upload, server=moto, url=f"s3://{bucket}")


@pytest.fixture(params=["s3", "gs", "hf"])
def store(request, tmp_path, loopback, monkeypatch):
    """`upload(folder)` returns the address of a folder in `tmp_path`, and `denied` is one without access."""
    if request.param == "s3":
        yield SimpleNamespace(upload=request.getfixturevalue("s3").upload, denied="s3://denied/a")
        return
    with ExitStack() as stack:
        if request.param == "gs":
            url = stack.enter_context(file_server(tmp_path, Google)).url
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
            for protocol in ("gs", "gcs"):
                fsspec.config.conf[protocol] |= {"token": "anon", "endpoint_url": url, "project": "test"}
            root, denied = "gs://data", "gs://denied/a"
        else:
            url = stack.enter_context(file_server(tmp_path, Hub)).url
            # The client reads its variables on import, and its telemetry asks the default endpoint.
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
            monkeypatch.setenv("HF_ENDPOINT", url)
            fsspec.config.conf["hf"] |= {"endpoint": url, "token": "hf_SECRET"}
            root, denied = "hf://datasets/me/data", "hf://datasets/me/private/a"
        yield SimpleNamespace(upload=lambda folder: f"{root}/{folder.relative_to(tmp_path)}", denied=denied)
