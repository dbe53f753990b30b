"""Downloads, against a server on loopback."""

import hashlib
import socket
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from types import SimpleNamespace

import pooch
import pytest
from public_data import OPT_IN, cached_or_skipped

import cellferry as cf
from cellferry.datasets import _cache

FILES = {"lab/repo/abc/genes.txt": b"eve ftz\n1 2\n3 4\n", "lab/repo/abc/xyz.txt": b"x y z\n1 2 3\n4 5 6\n"}
FIRST, SECOND = FILES


def put(folder, path, content):
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    (folder / path).write_bytes(content)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, a registry of `FILES`, and a port that refuses connections."""
    rows = [f"drosophila_embryo\t{path}\t{hashlib.sha256(content).hexdigest()}" for path, content in FILES.items()]
    (tmp_path / "registry.tsv").write_text("\n".join(["set\tpath\tsha256", *rows]))
    monkeypatch.setattr(_cache, "REGISTRY", tmp_path / "registry.tsv")
    monkeypatch.setenv("CELLFERRY_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv(OPT_IN, raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(_cache, "BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield tmp_path / "cache"


@pytest.fixture
def server(cache, tmp_path, monkeypatch):
    served = SimpleNamespace(folder=tmp_path / "served", requests=[])
    for path, content in FILES.items():
        put(served.folder, path, content)

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            served.requests.append(self.path[1:])

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=served.folder)) as http:
        Thread(target=http.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(_cache, "BASE_URL", f"http://127.0.0.1:{http.server_port}")
        yield served
        http.shutdown()


def test_downloads_once_into_the_sources_layout(cache, server):
    for _ in range(2):
        adata = cf.datasets.drosophila_embryo()
        assert adata.X.tolist() == [[1, 2], [3, 4]]
        assert adata.obsm["spatial"].tolist() == [[1, 3], [4, 6]]
    assert server.requests == list(FILES)
    assert {path: (cache / path).read_bytes() for path in FILES} == FILES


def test_default_cache(server, tmp_path, monkeypatch):
    monkeypatch.delenv("CELLFERRY_DATA")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / name)
    cf.datasets.drosophila_embryo()
    assert (tmp_path / "cellferry" / FIRST).exists()


def test_a_wrong_download_is_refused_and_not_kept(cache, server):
    put(server.folder, FIRST, b"eve ftz\n9 9\n9 9\n")
    with pytest.raises(ValueError, match=r"SHA256.*genes\.txt"):
        cf.datasets.drosophila_embryo()
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_a_damaged_file_is_downloaded_again(cache, server):
    put(cache, FIRST, b"eve")
    cf.datasets.drosophila_embryo()
    assert (cache / FIRST).read_bytes() == FILES[FIRST]


def test_a_file_that_left_the_server(server):
    (server.folder / SECOND).unlink()
    with pytest.raises(OSError, match=r"(?s)HTTPError.*xyz\.txt"):
        cf.datasets.drosophila_embryo()


def test_offline_the_error_says_which_file_to_put_where(cache):
    for done, path in enumerate(FILES):
        with pytest.raises(OSError, match="CELLFERRY_DATA") as error:
            cf.datasets.drosophila_embryo()
        steps = [line.strip() for line in str(error.value).splitlines()[1:]]
        assert steps[::2] == [f"{_cache.BASE_URL}/{left}" for left in list(FILES)[done:]]
        assert steps[1::2] == [f"as {cache / left}" for left in list(FILES)[done:]]
        put(cache, path, FILES[path])
    assert cf.datasets.drosophila_embryo().shape == (2, 2)


def test_offline_a_damaged_file_is_named_and_left(cache):
    put(cache, FIRST, b"eve")
    with pytest.raises(OSError, match=r"genes\.txt \(the file there has a wrong checksum"):
        cf.datasets.drosophila_embryo()
    assert (cache / FIRST).read_bytes() == b"eve"


def test_tests_download_only_what_is_lacking_and_only_when_asked(cache, server, monkeypatch):
    with cached_or_skipped():
        with pytest.raises(pytest.skip.Exception, match=OPT_IN):
            cf.datasets.drosophila_embryo()
        monkeypatch.setenv(OPT_IN, "1")
        put(cache, FIRST, b"eve")
        with pytest.raises(AssertionError, match="damaged"):
            cf.datasets.drosophila_embryo()
        assert not server.requests
        put(cache, FIRST, FILES[FIRST])
        cf.datasets.drosophila_embryo()
    assert server.requests == [SECOND]


def test_tests_skip_without_a_network(monkeypatch):
    monkeypatch.setenv(OPT_IN, "1")
    with cached_or_skipped(), pytest.raises(pytest.skip.Exception, match="no network"):
        cf.datasets.drosophila_embryo()
