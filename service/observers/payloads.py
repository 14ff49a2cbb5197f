"""The payload log: a share of the answered requests, with their inputs and outputs, as JSON Lines."""

import logging
import os
import random
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import LoadError, ModelpoolError
from modelpool.runtime.core.values import converted, size_of
from modelpool.service.formats.json_writer import dumps
from modelpool.service.observers.record import Record

logger = logging.getLogger(__name__)

_FILES = 8
_MOST_WAITING, _MOST_BYTES_WAITING = 10_000, 32 * 2**20
_SECONDS_BETWEEN_WRITES = 0.1


class PayloadLog:
    """The event loop only queues a line. A thread of its own writes it, and drops it if the disk won't take it."""

    def __init__(self, folder: Path, rate: float, max_bytes: int) -> None:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise LoadError(f"--payload-log: {folder}: {error.strerror}") from error
        self._folder, self._rate, self._max_bytes = folder, rate, max_bytes
        self._max_file_bytes = max_bytes // _FILES
        self._waiting: deque[tuple[dict[str, Any], int]] = deque()
        # Each count is changed by only one of the two threads.
        self.written = self._refused = self._failed = self._bytes_queued = self._bytes_taken = 0
        self._file: int | None = None
        self._file_bytes, self._closing = 0, threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="modelpool-payloads", daemon=True)
        self._writer.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    def observe(self, records: Sequence[Record]) -> None:
        for record in records:
            if random.random() < self._rate and record.status == 200 and (values := record.values()):
                size = size_of(values["inputs"]) + size_of(values["outputs"])
                waiting_bytes = self._bytes_queued - self._bytes_taken
                if len(self._waiting) >= _MOST_WAITING or waiting_bytes + size > _MOST_BYTES_WAITING:
                    self._refused += 1
                    continue
                names = {"request_id": record.id.decode(), "model": record.model, "version": record.version}
                self._waiting.append(({"time": datetime.now(UTC), **names, **values}, size))
                self._bytes_queued += size

    def close(self) -> None:
        self._closing.set()
        self._writer.join(1)

    def _write_until_closed(self) -> None:
        is_last, last_cause = False, ""
        while not is_last:
            is_last = self._closing.wait(_SECONDS_BETWEEN_WRITES)
            while self._waiting:
                fields, size = self._waiting.popleft()
                try:
                    self._write(dumps(fields | {"inputs": converted(fields["inputs"])}) + b"\n")
                    self.written += 1
                except (OSError, TypeError, ModelpoolError) as error:
                    self._failed += 1
                    if last_cause != (last_cause := getattr(error, "strerror", None) or type(error).__name__):
                        logger.warning("lines of the payload log are being dropped: %s", last_cause)
                self._bytes_taken += size

    def _write(self, line: bytes) -> None:
        if len(line) > self._max_file_bytes:
            raise OSError(0, "a line is over an eighth of --payload-log-size")
        is_full = self._file_bytes + len(line) > self._max_file_bytes
        if self._file is None or is_full or not os.fstat(self._file).st_nlink:
            self._rotate()
        assert self._file is not None
        try:
            if os.pwrite(self._file, line, self._file_bytes) < len(line):
                raise OSError(0, "the disk is full")
        except OSError:
            os.ftruncate(self._file, self._file_bytes)  # half a line would spoil the file for every reader
            raise
        self._file_bytes += len(line)

    def _rotate(self) -> None:
        """Opens a new file, and deletes the oldest ones to make room for it."""
        if (file := self._file) is not None:
            self._file = None
            os.close(file)
        room = self._max_bytes - self._max_file_bytes
        for path in sorted(self._folder.glob("payloads-*.jsonl"), reverse=True):
            with suppress(FileNotFoundError):
                if (room := room - path.stat().st_size) < 0:
                    path.unlink()
        name = f"payloads-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{os.getpid()}.jsonl"
        self._file, self._file_bytes = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), 0
