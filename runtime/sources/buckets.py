"""`s3://`, `gs://` and `az://` sources: a copy of the bucket in the cache, and changes that are made in the bucket.

A bucket can't rename a folder. So a version is hidden by a marker while it is written or removed, and the change takes
effect as that one object goes or comes.
"""

import fcntl
import json
import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

from modelpool.runtime.core.errors import ConflictError, LoadError, NotReadyError, missing_extra
from modelpool.runtime.sources.places import (
    CANDIDATES,
    INCOMPLETE,
    NUMBERS,
    PUSHED,
    SETTINGS,
    WITHDRAWN,
    highest_version,
    is_version,
)
from modelpool.runtime.sources.settings_file import with_line
from modelpool.runtime.sources.stores import (
    JUST_CHANGED,
    SECONDS_UNTIL_ABANDONED,
    Store,
    beside_if_withdrawn,
)
from modelpool.runtime.system.fingerprint import digest

logger = logging.getLogger(__name__)

Tags: TypeAlias = dict[str, str]
"""Each object's key, and something that changes when it does."""
Object: TypeAlias = Mapping[str, Any]
"""The library's ObjectMeta."""
Objects: TypeAlias = dict[str, Object]

_LARGEST_COPY, _SMALLEST_PART, _MOST_PARTS = 5 * 10**9, 5 * 2**20, 10_000  # S3's limits
_MOST_TRIES = 20
# A server's marker holds one of these: that the version is on its way out, or who is writing it.
_REMOVING, _TOKEN = b"removing", re.compile(b"[0-9a-f]{32}")
_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
_CLIENT = {"connect_timeout": timedelta(seconds=5), "timeout": timedelta(minutes=30)}
_CAUSE = re.compile(
    r"<Code>(\w+)</Code>|\b([45]\d\d [A-Z][a-z]+(?: [A-Z][a-z]+)*)|(Connection refused|timed out|dns error|BadScheme)"
)


class Bucket(Store):
    is_whole = True

    def __init__(self, address: str, cache_folder: Path) -> None:
        if re.match(r"\w+://[^/]*:[^/]*@|.*\?", address):
            raise LoadError("a bucket's address can't hold credentials; set its cloud's usual variables")
        try:
            from obstore.store import from_url
        except ImportError:
            raise LoadError(f"{address} {missing_extra('storage')}") from None
        self._address, scheme = address, address.partition(":")[0]
        # An http:// endpoint can only be one that the user has named.
        plain = (
            {"allow_http": True}
            if any(os.environ.get(f"AWS_ENDPOINT{end}", "")[:5] == "http:" for end in ("", "_URL"))
            else {}
        )
        self._lock, self._complaint = threading.Lock(), ""
        try:
            with self._reaching():
                url = address.replace(scheme, scheme.lower(), 1).rstrip("/")
                self._store: Any = from_url(url, retry_config=_RETRIES, client_options=_CLIENT | plain)
            self._own = _claim(cache_folder / "buckets", digest([address.encode()]))
        except (NotReadyError, OSError) as error:
            raise LoadError(str(error)) from None
        self.folder = self._own / "copy" / address.rstrip("/").rpartition("/")[2]
        self.folder.mkdir(parents=True, exist_ok=True)
        self._copied: Tags = json.loads(record.read_bytes()) if (record := self._own / "tags.json").exists() else {}
        self._listed: Tags | None = None
        self._given_up: set[bytes] = set()
        self._are_files: dict[tuple[str, datetime], bool] = {}
        try:
            self._copy_changes()
        except NotReadyError as error:
            if not self._copied:
                raise LoadError(str(error)) from None
            self._complain(f"{error}; serving the copy in the cache")

    def refresh(self) -> None:
        try:
            self._copy_changes()
        except NotReadyError as error:
            self._complain(f"{error}; serving the copy in the cache")
        else:
            self._complaint = ""

    def withdrawn(self, home: Path) -> list[int]:
        """As of the last look, since those are not copied."""
        prefix = f"{self._key(home / WITHDRAWN)}/"
        names = {key.removeprefix(prefix).partition("/")[0] for key in self._listed or () if key.startswith(prefix)}
        return sorted(map(int, filter(is_version, names)))

    def add(self, folder: Path, home: Path, as_candidate: bool) -> int:
        settings = folder / SETTINGS
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        files.pop(SETTINGS, None)
        with self._reaching():
            highest = max([highest_version(home, int(as_candidate)), *self._versions_in(home)])
            version = next(one for one in count(highest + 1) if self.claim(home, one))
            target = self._key(home / (CANDIDATES if as_candidate else "") / str(version))
            with self._filling(target, files):
                for name, file in files.items():
                    self._upload(file, f"{target}/{name}")
                if settings.exists() and not self._put_if(self._key(home / SETTINGS), settings.read_bytes(), None):
                    raise ConflictError(JUST_CHANGED)
        return version

    def claim(self, home: Path, version: int) -> bool:
        with self._reaching():
            return self._put_if(self._key(home / NUMBERS / str(version)), b"", None)

    def move(self, folder: Path, target: Path) -> None:
        old, new = self._key(folder), self._key(target)
        with self._reaching():
            if (there := self._list(new)) and f"{new}/{INCOMPLETE}" not in there:
                new = self._key(beside_if_withdrawn(target))
            sizes = {key.removeprefix(f"{old}/"): one["size"] for key, one in self._list(old).items()}
            if not sizes or INCOMPLETE in sizes:
                raise ConflictError(JUST_CHANGED)
            with self._filling(new, sizes):
                for name, size in sizes.items():
                    self._copy(f"{old}/{name}", f"{new}/{name}", size)
        self.delete(folder)

    def delete(self, folder: Path) -> None:
        with self._reaching():
            self._store.put(f"{self._key(folder)}/{INCOMPLETE}", _REMOVING)
        with suppress(NotReadyError), self._reaching():  # it is hidden now, and any server's poll removes the rest
            self._clear(self._key(folder))

    def set_line(self, path: Path, key: str, fields: Mapping[str, Any] | None, version: int | None = None) -> None:
        with self._reaching():
            for _ in range(_MOST_TRIES):
                content, read = self._read(self._key(path))
                if self._put_if(self._key(path), with_line(content, key, fields, version), read):
                    return
        raise ConflictError(JUST_CHANGED)

    @contextmanager
    def _filling(self, prefix: str, names: Collection[str]) -> Iterator[None]:
        """Hides a version's folder while its objects arrive, and removes it unless they all do.

        It takes over from a server that has begun the same move, since that one may be dead. The marker says whose
        turn it is.
        """
        marker, token = f"{prefix}/{INCOMPLETE}", uuid.uuid4().hex.encode()
        try:
            _, begun = self._read(marker)
            if (not begun and self._list(prefix)) or not self._put_if(marker, token, begun):
                raise ConflictError(JUST_CHANGED)
            if not begun and len(self._list(prefix)) > 1:  # another server has finished it meanwhile
                self._store.delete(marker)
                raise ConflictError(JUST_CHANGED)
            yield
            self._store.put(f"{prefix}/{PUSHED}", b"")
            expected = {f"{prefix}/{name}" for name in (*names, PUSHED, INCOMPLETE)}
            if self._list(prefix).keys() != expected or self._read(marker)[0] != token:
                raise ConflictError(JUST_CHANGED)
            self._store.delete(marker)
        except BaseException as error:
            self._given_up.add(token)
            with suppress(Exception):  # the next poll that reaches the bucket tries again
                self._clear_abandoned(self._list(prefix))
            if isinstance(error, FileNotFoundError):
                raise ConflictError(JUST_CHANGED) from None
            raise

    def _clear_abandoned(self, objects: Objects) -> None:
        """An empty marker is another tool's, and stays."""
        for marker in (key for key, one in objects.items() if key.endswith(f"/{INCOMPLETE}") and one["size"]):
            prefix, (token, read) = marker.removesuffix(f"/{INCOMPLETE}"), self._read(marker)
            changed = max(one["last_modified"] for key, one in objects.items() if key.startswith(f"{prefix}/"))
            is_old = _TOKEN.fullmatch(token) and time.time() - changed.timestamp() > SECONDS_UNTIL_ABANDONED
            if token == _REMOVING or token in self._given_up or (is_old and read and read["last_modified"] <= changed):
                self._clear(prefix)

    def _clear(self, prefix: str) -> None:
        marker = f"{prefix}/{INCOMPLETE}"
        if marker in (objects := self._list(prefix)):
            for key in (*(objects.keys() - {marker}), marker):
                with suppress(FileNotFoundError):  # another server may be at it too
                    self._store.delete(key)

    def _read(self, key: str) -> tuple[bytes, Object | None]:
        try:
            reply = self._store.get(key)
        except FileNotFoundError:
            return b"", None
        read = reply.meta
        return bytes(reply.bytes()), read

    def _put_if(self, key: str, content: bytes, read: Object | None) -> bool:
        """Only if the object is still as it was read or, with None, is still missing."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        mode = {name: read[name] for name in ("e_tag", "version") if read[name]} if read else "create"
        try:
            self._store.put(key, content, mode=mode)
        except (AlreadyExistsError, PreconditionError):
            return False
        return True

    def _copy(self, key: str, target: str, size: int) -> None:
        if not size:  # it may be an empty folder's marker, which can't be copied
            self._store.put(target, b"")
        elif size <= _LARGEST_COPY:
            self._store.copy(key, target)
        else:
            file = self._own / "large object"  # one name, so that a killed server leaves no more than one
            try:
                self._download(key, file)
                self._upload(file, target)
            finally:
                file.unlink(missing_ok=True)

    def _upload(self, file: Path, key: str) -> None:
        part_size = max(_SMALLEST_PART, file.stat().st_size // _MOST_PARTS + 1)
        self._store.put(key, file, chunk_size=part_size, max_concurrency=2)

    def _download(self, key: str, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._store.get(key).stream(2**22))

    def _copy_changes(self) -> None:
        """Files that belong together are put in place together, once they have stopped changing."""
        with self._lock, self._reaching():
            objects, before = self._list(None), self._listed
            listed = {key: f"{one['e_tag']} {one['size']}" for key, one in objects.items()}
            now, copied, earlier = _units(listed), _units(self._copied), _units(listed if before is None else before)
            self._listed, gone = listed, [unit for unit in copied if unit not in now]
            # A promoted version arrives before its candidate goes.
            for unit in (*now, *gone):
                tags = now.get(unit, {})
                is_settled = unit.endswith(".toml") or f"{unit}/{PUSHED}" in tags or tags == earlier.get(unit, {})
                if tags != copied.get(unit) and (is_settled or (not tags and listed)):
                    self._replace(self.folder / unit, copied.get(unit, {}), tags)
            with suppress(NotReadyError), self._reaching():  # this server's credentials may only read
                self._clear_abandoned(objects)

    def _replace(self, unit: Path, old: Tags, new: Tags) -> None:
        parts = {key: self._own / f"{uuid.uuid4().hex}.part" for key, tag in new.items() if old.get(key) != tag}
        try:
            for key, part in parts.items():
                self._download(key, part)
            for key, part in parts.items():
                # Some servers answer for an empty folder's marker as for an empty file, so it was copied as one.
                for marker in filter(Path.is_file, (self.folder / key).parents[: key.count("/")]):
                    marker.unlink()
                (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
                part.replace(self.folder / key)
        finally:
            for part in self._own.glob("*.part"):
                part.unlink()
        for key in old.keys() - new.keys():
            if (path := self.folder / key).is_file():
                path.unlink()
            with suppress(OSError):
                for parent in path.parents[: key.count("/")]:
                    parent.rmdir()

        self._copied = {key: tag for key, tag in self._copied.items() if key not in old} | new
        (part := self._own / "tags.part").write_text(json.dumps(self._copied))
        part.replace(self._own / "tags.json")

    def _list(self, prefix: str | None) -> Objects:
        """Without the empty objects, such as `fraud/`, that some tools write for folders."""
        objects = {one["path"]: one for page in self._store.list(prefix, chunk_size=1000) for one in page}
        folders = {key[: slash.start()] for key in objects for slash in re.finditer("/", key)} | {prefix or ""}
        return {key: one for key, one in objects.items() if key not in folders and self._is_file(one)}

    def _is_file(self, one: Object) -> bool:
        """The library drops a key's last slash, so only a request tells an empty folder from an empty file."""
        if one["size"] or not {INCOMPLETE, PUSHED, NUMBERS}.isdisjoint(one["path"].split("/")):
            return True
        if (seen := (one["path"], one["last_modified"])) not in self._are_files:
            self._are_files[seen] = self._read(one["path"])[1] is not None
        return self._are_files[seen]

    def _versions_in(self, home: Path) -> Iterator[int]:
        for key in self._list(self._key(home) or None):
            first, second, *_ = (*key.removeprefix(self._key(home)).lstrip("/").split("/"), "")
            if is_version(name := second if first in (CANDIDATES, WITHDRAWN, NUMBERS) else first):
                yield int(name)

    def _key(self, path: Path) -> str:
        return "/".join(path.relative_to(self.folder).parts)

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            logger.warning("%s", complaint)
        self._complaint = complaint

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """The library's own messages quote requests and replies, which can hold a key's id or a signature."""
        try:
            yield
        except (ConflictError, LoadError):
            raise
        except Exception as error:  # noqa: BLE001 - it raises its own, and the system's
            found = _CAUSE.search(str(error))
            cause = getattr(error, "strerror", None) or (found[found.lastindex or 0] if found else type(error).__name__)
            raise NotReadyError(f"{self._address} can't be used: {cause}") from None


def _units(tags: Tags) -> dict[str, Tags]:
    """By what changes as one: a version's folder, a settings file, or the rest of a folder."""
    units: dict[str, Tags] = {}
    for key, tag in tags.items():
        *parents, _ = parts = key.split("/")
        if not {"", ".", ".."}.isdisjoint(parts) or not {WITHDRAWN, NUMBERS}.isdisjoint(parents[:2]):
            continue
        depth = next((at + 1 for at, name in enumerate(parents[:3]) if is_version(name)), None)
        unit = "/".join(parents[:depth]) if depth else key if key.endswith(".toml") else "/".join(parents[:1])
        units.setdefault(unit, {})[key] = tag
    return {unit: own for unit, own in units.items() if f"{unit}/{INCOMPLETE}" not in own}


def _claim(parent: Path, name: str) -> Path:
    """A folder that no other running server uses, and that the next one to start finds again."""
    for number in count():
        (folder := parent / f"{name}-{number}").mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
            break
    return folder
