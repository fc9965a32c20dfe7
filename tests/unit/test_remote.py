"""`Url`, against an S3 server and against fsspec's own file systems."""

import errno
import math
import multiprocessing
import pickle
import sys
import traceback
import tracemalloc
import uuid
from pathlib import Path

import numpy as np
import pytest

from tests.support import s3 as servers
from torchtitan.config.manager import load_config
from torchtitan.errors import UserError, explain
from torchtitan.utils.remote import Url, delete, s3, set_timeout, user_location

DATA = np.random.default_rng(0).bytes(11 * 2**20)


@pytest.fixture(params=["file", "memory", "moto", pytest.param("seaweed", marks=pytest.mark.full)])
def root(request, tmp_path):
    if request.param in ("file", "memory"):
        yield Url(f"{request.param}://{tmp_path}/run")
        return
    endpoint = request.getfixturevalue(f"{request.param}_endpoint")
    with servers.using(endpoint):
        yield servers.make_bucket(endpoint, uuid.uuid4().hex) / "run"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * 2**20)  # the least that S3 takes


def test_a_url_is_a_path_like_value():
    url = user_location("s3://bucket/run/") / "a.tar.gz"
    assert (str(url), url.name) == ("s3://bucket/run/a.tar.gz", "a.tar.gz")
    assert url.parent.parent == url.parent.parent.parent == Url("s3://bucket")
    assert {pickle.loads(pickle.dumps(url))} == {url}
    assert user_location("~/a") == Path.home() / "a"


def test_objects_are_written_listed_read_and_deleted(root):
    assert not root.exists() and root.scan() == []
    names = {"a.bin": b"0123456789", "empty": b"", "sub/b [1]+%20é.bin": b"b"}
    etags = {name: (root / name).write_bytes(data) for name, data in names.items()}
    (root.parent / f"{root.name}-2" / "other").write_bytes(b"")
    assert {name: (root / name).read_bytes() for name in names} == names
    assert [(info.url.name, info.is_dir) for info in root.scan()] == [("a.bin", False), ("empty", False), ("sub", True)]
    listed = root.scan(recursive=True)
    assert [(info.url, info.size, info.etag) for info in listed] == [(root / n, len(names[n]), etags[n]) for n in names]
    assert root.is_dir() and not root.is_file() and not (root / "a.bin").is_dir()
    ranges = [(2, 5), (8, 20), (10, 12), (3, 3)]
    assert [(root / "a.bin").read_range(*each) for each in ranges] == [b"234", b"89", b"", b""]
    delete([*(info.url for info in listed), root / "missing"])
    assert not root.exists()
    with pytest.raises(FileNotFoundError) as error:
        (root / "a.bin").read_bytes()
    assert error.value.filename == f"{root}/a.bin"


def test_a_read_notices_that_the_object_has_changed(root):
    etag = (root / "a").write_bytes(b"0123456789")
    assert (root / "a").read_range(2, 4, etag=etag) == b"23"
    (root / "a").write_bytes(bytes(1000))
    with pytest.raises(OSError, match="changed"):
        (root / "a").read_range(2, 4, etag=etag)


def test_a_write_that_raises_leaves_the_old_object(root):
    def blocks():
        yield DATA
        raise KeyError

    (root / "a").write_bytes(b"old")
    with pytest.raises(KeyError):
        (root / "a").write(blocks())
    assert (root / "a").read_bytes() == b"old" and root.iterdir() == [root / "a"]


def test_conditional_writes(root):
    first = (root / "a").create(b"1")
    second = (root / "a").update(b"22", first)
    for refused in (lambda: (root / "a").create(b"22"), lambda: (root / "a").update(b"3", first)):
        with pytest.raises(FileExistsError):
            refused()
    assert (root / "a").read_bytes() == b"22"
    (root / "a").unlink()
    with pytest.raises(FileExistsError):
        (root / "a").update(b"4", second)


def test_parts_make_room_for_a_terabyte(monkeypatch):
    monkeypatch.undo()
    sizes = [s3.part_size(number) for number in range(1, 10_001)]
    assert sum(sizes) > 2**40 and max(sizes) <= 2**29


@servers.on_both_servers
@pytest.mark.parametrize(
    "fault", ["error", "lost", *(pytest.param(f, marks=pytest.mark.full) for f in ("slow_down", "reset", "truncate"))]
)
def test_each_kind_of_request_is_retried(bucket, proxy, fault):
    kinds = [("POST", "uploads"), ("PUT", "partNumber=2"), ("POST", "uploadId"), ("GET", "big"), ("GET", "list-type")]
    rules = [proxy.inject(fault, *kind) for kind in (*kinds, ("PUT", "lease"), ("POST", "delete"))]
    (bucket / "big").write([DATA[:7], np.frombuffer(DATA[7:], np.uint8).data])
    assert (bucket / "big").read_bytes() == DATA
    etag = (bucket / "lease").create(b"mine")
    rules.append(proxy.inject(fault, "PUT", "lease"))
    (bucket / "lease").update(b"still mine", etag)
    delete(bucket.iterdir())
    assert all(rule.fired for rule in rules) and bucket.scan() == []


@pytest.mark.parametrize("fault", ["stall", "stall_body"])
def test_a_stall_is_retried(bucket, proxy, fault):
    (bucket / "a").write_bytes(b"0123456789")
    set_timeout(3)
    rule = proxy.inject(fault, "GET")
    assert (bucket / "a").read_range(2, 8) == b"234567" and rule.fired


def test_a_lasting_failure_raises_and_aborts_the_upload(bucket, proxy):
    set_timeout(5)  # the first request must also create the client in this time
    stall = proxy.inject("stall", "PUT", "partNumber=2", times=math.inf)
    with pytest.raises(TimeoutError) as error:
        (bucket / "big").write_bytes(DATA)
    assert stall.fired and "comm.storage_timeout_seconds" in explain(error.value)[0]
    assert proxy.requests[-1].method == "DELETE" and bucket.scan() == []


@pytest.mark.full
def test_ssl_errors_are_retried(bucket, proxy):
    set_timeout(8)  # an attempt gets a part of this, in which it must load the certificates
    with servers.using(proxy.endpoint.replace("http", "https")), pytest.raises(TimeoutError, match=r"SSL|ssl"):
        (bucket / "a").read_bytes()


@pytest.mark.full
def test_a_large_write_holds_only_a_few_parts(bucket):
    bucket.exists()  # the client is not counted
    tracemalloc.start()
    try:
        (bucket / "big").write(memoryview(DATA)[: 2**20] for _ in range(80))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (bucket / "big").stat().size == 80 * 2**20 and peak < (2 * s3.CONCURRENT_PARTS + 1) * s3.PART_BYTES


def test_a_forked_child_gets_its_own_client(bucket):
    (bucket / "parent").write_bytes(b"")
    child = multiprocessing.get_context("fork").Process(target=(bucket / "child").write_bytes, args=(b"",))
    child.start()
    child.join(60)
    assert [url.name for url in bucket.iterdir()] == ["child", "parent"]


@servers.on_both_servers
def test_what_is_missing_is_named(bucket, proxy, monkeypatch):
    bucket.check_access("key", write=True)
    assert bucket.scan() == []
    with pytest.raises(UserError, match="The bucket absent does not exist"):
        Url("s3://absent/run").check_access("key")
    for method, action in {"GET": "list", "PUT": "write to", "HEAD": "read from", "DELETE": "delete from"}.items():
        proxy.inject("denied", method)
        with pytest.raises(UserError, match=f"key: cannot {action} {bucket}. Permission denied"):
            bucket.check_access("key", write=True)
    with pytest.raises(UserError, match="driver for unheard://"):
        Url("unheard://a").exists()
    s3.connect.cache_clear()
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UserError, match=r"\[s3\]"):
        bucket.exists()


def test_an_error_hides_the_password_of_the_endpoint():
    set_timeout(0.5)
    endpoint = f"http://user:hunter2@127.0.0.1:{servers.free_port()}"
    with servers.using(endpoint), pytest.raises(OSError) as error:
        Url("s3://bucket/a").read_bytes()
    assert error.value.errno in (errno.ETIMEDOUT, errno.EINVAL)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/run",
        "s3://key:a/hunter2@bucket/run",
        "https://hunter2@127.0.0.1/a",
        "https://127.0.0.1/a?X-Amz-Date=1&X-Amz-Signature=hunter2",
        "az://container/a?sv=1&sig=hunter2",
    ],
)
def test_credentials_in_a_url_are_refused_without_an_echo(url, tmp_path):
    (tmp_path / "good.toml").write_text(f'[[training.sources]]\ndataset_path = "{url}"')
    (tmp_path / "broken.toml").write_text(f"[checkpoint]\nfolder = {url}")
    flags = [["--checkpoint.folder", url], [f"--typo={url}"], [url]]
    for arguments in flags + [["--job.config_file", str(path)] for path in tmp_path.iterdir()]:
        with pytest.raises(UserError, match=r"password or a signature|not valid TOML|typo|Expected a flag") as error:
            load_config(arguments)
        assert "hunter2" not in str(error.value)
    # Earlier releases streamed from such URLs, so their configs must still load.
    assert load_config(["--training.dataset", "hf:json", "--training.dataset_path", url]).training.dataset_path == url


@pytest.mark.parametrize(
    "url", ["abfs://container@account/a", "http://127.0.0.1:80/a@b", "hf://datasets/a/b@main", "s3://b/part-?.bin"]
)
def test_other_urls_are_not_mistaken_for_credentials(url):
    assert str(Url(url)) == url
