import contextlib
import io
import os
import resource

import pytest
import torch

from dsquant import DSQuantError
from tests.nvme import file_size_limit, flip_a_bit, needs_nvme

pytestmark = [pytest.mark.slow, needs_nvme]

SIZE = 2**16


@pytest.fixture
def handle():
    from dsquant.deepspeed.nvme import aio

    return aio.CheckedHandle(aio.load_op().aio_handle(intra_op_parallelism=2))


def random_bytes(size=SIZE):
    return torch.randint(256, (size,), dtype=torch.uint8)


def test_bytes_come_back_and_an_idle_wait_is_harmless(handle, tmp_path):
    written, read = random_bytes(), random_bytes()
    assert handle.wait() == 0
    assert handle.async_pwrite(written, tmp_path / "file") == 0
    assert handle.wait() == 1
    assert handle.async_pread(read, tmp_path / "file") == 0
    assert handle.wait() == 1
    assert torch.equal(read, written)
    assert handle.failure is None


@pytest.mark.parametrize("ahead", [False, True])
def test_damage_and_a_lost_write_are_named_by_any_handle(handle, tmp_path, ahead):
    from dsquant.deepspeed.nvme import aio

    def write():
        handle.async_pwrite(random_bytes(2**22 + SIZE), file)
        handle.wait()
        return file.read_bytes()

    def read():
        reader.async_pread(torch.empty(2**22 + SIZE, dtype=torch.uint8), file)
        if ahead:
            reader.check_ahead()
        reader.async_pread(torch.empty(SIZE, dtype=torch.uint8), tmp_path / "other")
        assert reader.wait() == 2

    file, reader = tmp_path / "file", aio.CheckedHandle(aio.load_op().aio_handle())
    handle.async_pwrite(random_bytes(), tmp_path / "other")
    old, new = write(), write()
    for content, place in [(old, "0 to 4194304"), (new[:-1] + bytes([new[-1] ^ 1]), "4194304 to")]:
        file.write_bytes(content)
        for check in (read, lambda: aio.require_sound(file, SIZE)):
            with pytest.raises(DSQuantError, match=f"{file} is damaged: bytes {place}"):
                check()
    file.write_bytes(new)
    read()
    flip_a_bit(tmp_path / "other")
    with pytest.raises(DSQuantError, match="other is damaged"):
        read()


def test_a_missing_or_short_file_is_named(handle, tmp_path):
    with pytest.raises(DSQuantError, match=f"{tmp_path}/file: No such file"):
        handle.async_pread(random_bytes(), tmp_path / "file")
    (tmp_path / "file").write_bytes(bytes(SIZE))
    with pytest.raises(DSQuantError, match=f"{tmp_path}/file has 65536 bytes, and 66560 are"):
        handle.async_pread(random_bytes(), tmp_path / "file", 1024)
    assert "66560" in handle.failure


@pytest.mark.parametrize("limit", [0, SIZE + 4096])
def test_a_short_write_is_named_at_once(handle, tmp_path, limit):
    with file_size_limit(limit):
        if limit:
            handle.async_pwrite(random_bytes(), tmp_path / "fits")
        handle.async_pwrite(random_bytes(2 * SIZE), tmp_path / "large")
        with pytest.raises(DSQuantError, match=f"write 131072 bytes .*{tmp_path}/large: .*free"):
            handle.wait()


def test_a_refused_write_gives_the_reason_and_leaves_nothing_in_flight(handle, tmp_path):
    handle.async_pwrite(random_bytes(), tmp_path / "file")
    with pytest.raises(DSQuantError, match=f"{tmp_path}/gone/file: No such file"):
        handle.async_pwrite(random_bytes(), tmp_path / "gone/file")
    assert handle.wait() == 0
    assert (tmp_path / "file").stat().st_size == SIZE


def test_a_handle_dropped_with_a_write_in_flight_finishes_it(tmp_path):
    from dsquant.deepspeed.nvme import aio

    written = random_bytes()
    aio.CheckedHandle(aio.load_op().aio_handle()).async_pwrite(written, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == written.numpy().tobytes()


def test_memory_that_cannot_be_locked_is_an_error_with_the_size():
    from dsquant.deepspeed.nvme import aio

    with contextlib.ExitStack() as restore:
        limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (2**15, limits[1]))
        restore.callback(resource.setrlimit, resource.RLIMIT_MEMLOCK, limits)
        if os.geteuid() == 0:  # root has no such limit
            os.seteuid(65534)
            restore.callback(os.seteuid, 0)
        aio.require_lockable(4096, "ask for less")
        with pytest.raises(DSQuantError, match="need 1048576 bytes.*ulimit -l.*ask for less"):
            aio.require_lockable(2**20, "ask for less")


def test_libaio_is_found_when_stderr_is_no_file(monkeypatch):
    from dsquant.deepspeed.nvme import aio

    monkeypatch.setattr("sys.stderr", io.StringIO())
    assert aio.is_available.__wrapped__()


def test_missing_headers_are_named(monkeypatch):
    from dsquant.deepspeed.nvme import aio

    monkeypatch.setattr(aio, "is_available", lambda: False)
    with pytest.raises(DSQuantError, match="libaio-dev"):
        aio.load_op.__wrapped__()
