"""One writer at a time, and commits that are whole or absent."""

import http.server
import itertools
import threading
import time

import numpy as np
import pytest
import xarray

from layertap.store import Recipe, import_states, lease, open_store, verify
from layertap.store.errors import DamagedError, LeaseError, NotFoundError, StorageError
from layertap.store.objects import Folder, connect
from layertap.store.writer import open_writer
from tests.store.test_contract import arrays

RECIPE = Recipe("imported", 3, 24)


@pytest.fixture
def brief_leases(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.0)


def test_a_second_writer_is_refused_and_the_next_need_not_wait(place):
    with open_writer(place, RECIPE), pytest.raises(LeaseError, match="Another job is writing"):
        import_states(arrays(range(3)), place)
    assert import_states(arrays(range(3)), place).collections["texts"].ok == 3
    assert connect(place).get(lease.KEY) == b"{}"


def test_a_paused_writer_that_wakes_cannot_touch_its_successors_rows(bucket, brief_leases):
    import_states(arrays(range(3)), bucket, shard_rows=8)
    paused = lease.Lease(connect(bucket))
    from layertap.store.writer import Writer

    writer = Writer(connect(bucket), paused, RECIPE)
    paused._stop.set()  # no more heartbeats
    time.sleep(0.3)
    import_states(arrays(range(3, 7)), bucket)

    writer.tables["texts"].upsert(["late"], {})
    states = {layer: np.ones((2, 1, 24), np.float32) for layer in (1, 3)}
    block = writer.block("texts", 0)
    for attempt in (
        lambda: block._write_layer(writer.fence, 1, [(np.array([3]), states)], False),
        writer.commit,
        lambda: writer.fence.put("zarr.json", b"{}"),
    ):
        with pytest.raises(LeaseError):
            attempt()
    paused.release()
    assert verify(bucket).ok
    assert np.array_equal(open_store(bucket)["texts"].read(1), arrays(range(7))["texts/mean"][0])


def test_a_pause_between_the_lease_check_and_the_write_is_fenced_too(bucket, brief_leases):
    import_states(arrays(range(3)), bucket, shard_rows=8)
    paused = lease.Lease(connect(bucket))
    put = paused.fence.objects.put

    def slow_put(*arguments, **options):
        paused.fence.objects.put = put
        import_states(arrays(range(3, 7)), bucket)
        put(*arguments, **options)

    paused._stop.set()
    time.sleep(0.3)
    paused.fence.objects.put = slow_put
    with pytest.raises(LeaseError):
        paused.fence.put("texts/mean/c/1/0/0", b"stale")
    assert verify(bucket).ok


def test_a_server_that_ignores_conditions_is_refused(monkeypatch):
    class Careless(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def reply(self, status):
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(200)

        def do_GET(self):
            self.reply(404)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
        monkeypatch.setattr(lease, "_holder", lambda objects: {})
        with pytest.raises(StorageError, match="ignores If-Match"):
            lease.Lease(connect("s3://any/store"))
        server.shutdown()


def test_a_missing_bucket_is_named(minio):
    with pytest.raises(StorageError, match=r"s3://nowhere/store.*bucket does not exist"):
        import_states(arrays(range(3)), "s3://nowhere/store")
    with pytest.raises(NotFoundError):
        open_store("s3://nowhere/store")


def test_a_crash_at_any_write_keeps_committed_rows_and_a_rerun_completes(tmp_path, monkeypatch):
    put, expected = Folder._put, arrays(range(12))["texts/mean"][0]
    for survived in itertools.count(0, 2):
        url, writes = tmp_path / str(survived), itertools.count()
        import_states(arrays(range(5)), url, shard_rows=8)

        def failing(self, *arguments, writes=writes, survived=survived):
            if next(writes) >= survived:
                raise OSError("No space left on device")
            put(self, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "_put", failing)
            try:
                import_states(arrays(range(5, 12)), url)
                break
            except StorageError:
                pass
        texts = open_store(url)["texts"]
        assert len(texts) in (5, 12)
        assert np.array_equal(texts.read(1), expected[: len(texts)])
        import_states(arrays(range(5, 12)), url)
        assert verify(url).ok
        assert np.array_equal(xarray.open_zarr(url, group="texts")["mean"][1], expected)
    assert survived > 30


def test_a_column_that_changes_type_is_never_read_as_the_old_one(tmp_path):
    import_states(arrays(range(2), label=[1, 2]), tmp_path)
    with open_writer(tmp_path, RECIPE) as writer:
        writer.tables["texts"].upsert(["new"], {"label": [2.5]})
        for key, data in writer.tables["texts"].stale_chunks():  # a commit that is cut off before its marker
            writer.fence.put(key, data)
    with pytest.raises(DamagedError, match="texts/label"):
        open_store(tmp_path)["texts"].column("label")
    import_states(arrays(range(2, 3), label=[2.5]), tmp_path)
    assert open_store(tmp_path)["texts"].column("label").tolist() == [1, 2, 2.5]


def test_a_large_file_goes_to_s3_in_parts(bucket):
    objects, data = connect(bucket), bytes(range(256)) * 420_000
    objects.put("lens", data)
    assert objects.tag("lens").endswith('-3"')
    assert objects.get("lens") == data
