"""A member's connection to the scheduler, at moments that whole jobs reach only by chance."""

import threading
import time

import pytest
import zmq

import bpscompress as bps
from bpscompress.settings import Cluster, read_settings
from bpscompress.transport import control
from bpscompress.transport.scheduler_client import SchedulerClient


def test_the_schedulers_last_words_are_not_overtaken_by_its_hanging_up():
    context = zmq.Context()
    scheduler = context.socket(zmq.ROUTER)
    port = scheduler.bind_to_random_port("tcp://127.0.0.1")

    def answer_and_hang_up():
        peer, _ = scheduler.recv_multipart()
        welcome = {"type": "welcome", "received": 0, "direct": True}
        waiting, abort = {"type": "waiting", "missing": "x"}, {"type": "abort", "reason": "why"}
        for message in (welcome, waiting, waiting, waiting, abort):
            scheduler.send_multipart([peer, control.encode(message)])
        context.destroy()

    member = SchedulerClient(read_settings("worker", {}), Cluster("127.0.0.1", port, 2, 1))
    wait = member.sockets.wait
    member.sockets.wait = lambda seconds: time.sleep(0.5) or wait(seconds)  # a busy host
    threading.Thread(target=answer_and_hang_up, daemon=True).start()
    with pytest.raises(bps.JobError, match=r"^why$"):
        member.join("worker")
    member.close()
