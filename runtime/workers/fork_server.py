"""Imports some modules once, and forks workers that share their memory: `python -m ...fork_server MODULE...`.

It runs no model and no user's code, so each worker starts clean. Its standard input is a socket. A request there
brings a worker's descriptors, and the first of those is told the worker's process id, and later its exit status.
"""

import gc
import importlib
import os
import select
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from modelpool.runtime.system.allocator import trim_allocator, use_one_heap
from modelpool.runtime.workers import child
from modelpool.runtime.workers.channel import Channel
from modelpool.runtime.workers.journal import Journal

NUMBER = struct.Struct("<i")
SERVING, BACKGROUND = b"s", b"b"
_DESCRIPTORS = 6


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals us too, while the server drains
    use_one_heap()
    _preload(sys.argv[1:])
    requests, (woken, wake) = socket.socket(fileno=os.dup(0)), os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    reports: dict[int, int] = {}
    while True:
        if woken in select.select([requests.fileno(), woken], [], [])[0]:
            os.read(woken, 4096)
            _report_ends(reports)
            continue
        priority, descriptors, _, _ = socket.recv_fds(requests, 1, _DESCRIPTORS)
        if not priority:
            os._exit(0)
        with suppress(OSError):  # no process can be made, which the server sees as a worker that ended at once
            if len(descriptors) == _DESCRIPTORS:
                if not (pid := os.fork()):
                    _become_a_worker(priority, descriptors, [requests.detach(), woken, wake, *reports.values()])
                reports[pid] = descriptors.pop(0)
                os.write(reports[pid], NUMBER.pack(pid))
        for descriptor in descriptors:
            os.close(descriptor)


def _preload(modules: list[str]) -> None:
    for module in modules:
        with suppress(Exception):  # a worker that needs it will say what is wrong
            importlib.import_module(module)
    sys.stdout.flush()
    gc.collect()
    trim_allocator()
    gc.freeze()  # or each worker's collector would write to every page, and so copy it


def _report_ends(reports: dict[int, int]) -> None:
    for pid in [*reports]:
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with suppress(OSError):
                os.write(reports[pid], NUMBER.pack(os.waitstatus_to_exitcode(status)))
            os.close(reports.pop(pid))


def _become_a_worker(priority: bytes, descriptors: list[int], not_its_own: list[int]) -> NoReturn:
    try:
        report, lifeline, output, *kept = descriptors
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, 0)  # so that a model which signals its group ends no other
        for standard, descriptor in enumerate((lifeline, output, output)):
            os.dup2(descriptor, standard)
        for descriptor in (*not_its_own, report, lifeline, output):
            os.close(descriptor)
        for descriptor in kept:
            os.set_inheritable(descriptor, False)
        if priority == BACKGROUND:
            os.setpriority(os.PRIO_PROCESS, 0, 19)
            with suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
        if random := sys.modules.get("numpy.random"):
            random.seed()  # or all workers would draw the same numbers
        importlib.invalidate_caches()
        child.serve(Channel(*kept[:2]), Journal(kept[2]))
    except BaseException:  # noqa: BLE001 - it must never return to the fork server's loop
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main()
