"""MXNet's engine guards none of its errors against threads, and a failed job gives it many."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import bpscompress.mxnet as bps
from bpscompress.mxnet import _engine
from bpscompress.runtime.default import default_job
from models import mx


def listed_errors() -> tuple[int, int]:
    """The address and the length of MXNet 1.9.1's `ThreadedEngine::global_exception_refs_`."""
    engine = ctypes.CFUNCTYPE(ctypes.c_void_p)(("_ZN5mxnet6Engine3GetEv", mx.base._LIB))()
    begin, end = (ctypes.c_size_t * 2).from_address(engine + 0x78)
    return begin, (end - begin) // 16


def test_the_list_of_errors_does_not_move_while_the_engine_may_search_it(alone: None) -> None:
    mx.nd.waitall()
    address, _ = listed_errors()
    pipeline = default_job().engine.pipeline
    pipeline.hold.begin()
    arrays = [bps.allreduce_(mx.nd.ones(1), name=f"w{i}") for i in range(300)]
    pipeline.abort("gave up")
    for array in arrays:
        with pytest.raises(bps.JobError, match="gave up"):
            array.wait_to_read()
    found = listed_errors()
    mx.nd.waitall()
    assert found == (address, len(arrays))


def test_errors_are_handed_to_the_engine_one_at_a_time() -> None:
    both_inside, met = threading.Barrier(2), []

    @_engine._Callback
    def completion(*_: int) -> None:
        with suppress(threading.BrokenBarrierError):
            met.append(both_inside.wait(0.2))

    words = ctypes.cast(completion, ctypes.c_void_p).value, 0, 0
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: _engine._complete(words, None, bps.JobError("lost")), range(2)))
    assert not met


def test_a_failure_does_not_give_an_array_back_while_its_address_is_read(
    alone: None, monkeypatch: pytest.MonkeyPatch
) -> None:
    pipeline, events = default_job().engine.pipeline, []
    current_pointer, complete = _engine._current_pointer, _engine._complete
    submitted = threading.Event()

    def read_as_the_job_fails(array: mx.nd.NDArray) -> int:
        submitted.wait()
        pipeline.abort("gave up")
        pipeline.close()
        events.append("read")
        return current_pointer(array)

    def give_back(*arguments: object) -> None:
        events.append("given back")
        complete(*arguments)

    monkeypatch.setattr(_engine, "_current_pointer", read_as_the_job_fails)
    monkeypatch.setattr(_engine, "_complete", give_back)
    array = bps.allreduce_(mx.nd.ones(1))
    submitted.set()
    with pytest.raises(bps.JobError, match="gave up"):
        array.wait_to_read()
    assert events == ["read", "given back"]
