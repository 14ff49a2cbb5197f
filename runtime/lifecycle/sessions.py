"""One model's open sessions. Only the event loop's thread calls any of this."""

import asyncio
import secrets
from collections.abc import Callable, Hashable

from modelpool.runtime.core.errors import NotFoundError, OverloadedError, TooLargeError, quote
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.core.state import State
from modelpool.runtime.lifecycle.loaded import LoadedVersion


class Session:
    """It holds a lease of its version, and lets its requests run one at a time, in the order that they came."""

    def __init__(self, table: "Sessions", owner: bytes, name: str, version: LoadedVersion) -> None:
        self.key, self.id, self.version, self.state = (owner, name), name, version.lease(), State()
        self.size, self.is_closed, self.is_lost = 0, False, False
        self._table = table
        self._line: dict[Hashable, Callable[[], None]] = {}
        self._timer = self._close_when_idle()
        version.sessions += 1

    def enter(self, request: Hashable, resume: Callable[[], None]) -> bool:
        """Returns whether the request may run now. If not, `resume` is called when it may. It must `leave`."""
        self.version.limits.check_queue(len(self._line) - 1)
        self._timer.cancel()
        self._line[request] = resume
        return len(self._line) == 1

    def keep(self) -> None:
        """Takes the changes of the request that has run. Raises if they are too large."""
        self._table.resize(self, self.state.size)
        self.state.commit()

    def leave(self, request: Hashable) -> None:
        """Undoes whatever the request has changed and not kept or, if that can't be done, closes the session."""
        has_run = request is next(iter(self._line))
        del self._line[request]
        if not has_run:
            return
        self.state.roll_back()
        self.is_lost |= self.state.is_spoiled
        if self._line:
            asyncio.get_running_loop().call_soon(next(iter(self._line.values())))
        if self.is_lost or self.is_closed:
            self.close()
        elif not self._line:
            self._timer = self._close_when_idle()

    def close(self) -> None:
        """It takes no more requests, and ends after those that it has."""
        self.is_closed = True
        self._timer.cancel()
        if self._table.forget(self, has_ended=not self._line):
            self.state.close()
            self.version.sessions -= 1
            self.version.release()

    def _close_when_idle(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._table.settings().session_idle, self.close)


class Sessions:
    """An owner is a caller's key. To any other, a session is as unknown as one that never was."""

    def __init__(self, settings: Callable[[], ModelSettings]) -> None:
        self.settings, self.size = settings, 0
        self._by_key: dict[tuple[bytes, str], Session] = {}
        self._unended: set[Session] = set()

    def __len__(self) -> int:
        return len(self._unended)

    def open(self, version: LoadedVersion, owner: bytes, name: str | None = None) -> Session:
        """A name that is in use begins again."""
        if earlier := self._by_key.get((owner, name or "")):
            earlier.close()
        if len(self) >= (most := self.settings().max_sessions):
            raise OverloadedError(f"the model has {most} open sessions, which is its max_sessions; close some")
        session = Session(self, owner, name or secrets.token_hex(16), version)
        self._by_key[session.key] = session
        self._unended.add(session)
        return session

    def find(self, owner: bytes, name: str) -> Session:
        if session := self._by_key.get((owner, name)):
            return session
        raise NotFoundError(
            f"unknown session {quote(name)}; it may have ended, been idle for over "
            f"{self.settings().session_idle:g} seconds, or been opened with another key or on another replica"
        )

    def close(self, version: int | None = None) -> None:
        for session in [*self._unended]:
            if version in (None, session.version.stored.number):
                session.close()

    def resize(self, session: Session, size: int) -> None:
        most, total = self.settings().max_session_bytes, self.size + size - session.size
        if size > session.size and total > most:
            kind = TooLargeError if size > most else OverloadedError
            raise kind(f"the model's sessions would hold {total} bytes, over its max_session_bytes of {int(most)}")
        self.size, session.size = total, size

    def forget(self, session: Session, has_ended: bool) -> bool:
        """Returns whether it has ended just now."""
        if self._by_key.get(session.key) is session:
            del self._by_key[session.key]
        if has_just_ended := has_ended and session in self._unended:
            self._unended.remove(session)
            self.resize(session, 0)
        return has_just_ended
