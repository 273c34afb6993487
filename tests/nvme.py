"""`needs_nvme` marks the tests of DeepSpeed's async I/O. Run as a module, this builds the op."""

import contextlib
import resource

import pytest

needs_nvme = pytest.mark.nvme


@contextlib.contextmanager
def file_size_limit(size):
    """A full disk for this process: no file can be written beyond `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def flip_a_bit(path, place=2048):
    """The lowest of a float, which no check of the values could find."""
    with open(path, "r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))


def pytest_configure(config):
    config.addinivalue_line("markers", "nvme: needs DeepSpeed's async_io op, and so libaio-dev")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Modules that need the op run last, so that `make test` can compile it meanwhile."""
    late = {item.path for item in items if item.get_closest_marker("nvme")}
    items.sort(key=lambda item: item.path in late)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """The build takes minutes with a cold cache, so it comes before the test's clock starts."""
    if item.get_closest_marker("nvme"):
        from dsquant.deepspeed.nvme import aio

        if aio.is_available():
            aio.load_op()
        else:
            item.add_marker(pytest.mark.skip(reason=aio.NEEDS_LIBAIO))
    return (yield)


if __name__ == "__main__":
    from dsquant.deepspeed.nvme import aio

    if aio.is_available():
        aio.load_op()
    else:
        print(f"The NVMe tests will be skipped: {aio.NEEDS_LIBAIO}")
