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
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

from modelpool.runtime.errors import ConflictError, LoadError, NotReadyError, missing_extra
from modelpool.runtime.fingerprint import digest
from modelpool.runtime.repository.places import CANDIDATES, INCOMPLETE, PUSHED, WITHDRAWN, highest_version, is_version
from modelpool.runtime.repository.settings_file import with_line
from modelpool.runtime.repository.stores import Store, beside_if_withdrawn

logger = logging.getLogger(__name__)

Tags: TypeAlias = dict[str, str]
"""Each object's key, and something that changes when it does."""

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

    def add(self, folder: Path, home: Path, as_candidate: bool) -> int:
        from obstore.exceptions import AlreadyExistsError

        (folder / PUSHED).touch()
        with self._reaching():
            for version in count(max([highest_version(home, int(as_candidate)), *self._versions_in(home)]) + 1):
                target = self._key(home / (CANDIDATES if as_candidate or version > 1 else "") / str(version))
                with suppress(AlreadyExistsError):
                    self._store.put(f"{target}/{INCOMPLETE}", b"", mode="create")
                    if len(self._list(target)) == 1:  # or another server has just finished with this number
                        break
                    self._store.delete(f"{target}/{INCOMPLETE}")
            try:
                for file in filter(Path.is_file, folder.rglob("*")):
                    self._store.put(f"{target}/{file.relative_to(folder).as_posix()}", file, max_concurrency=2)
            except BaseException:
                with suppress(Exception):
                    self._remove(target)
                raise
            self._store.delete(f"{target}/{INCOMPLETE}")
        return version

    def move(self, folder: Path, target: Path) -> None:
        old, new = self._key(folder), self._key(target)
        with self._reaching():
            if not (keys := self._list(old)) or f"{old}/{INCOMPLETE}" in keys:
                raise ConflictError(
                    "another server has just moved this version; look at the model's status, and try again"
                )
            new = self._key(beside_if_withdrawn(target)) if self._list(new) else new
            self._store.put(f"{new}/{INCOMPLETE}", b"")
            for key in keys:
                self._store.copy(key, new + key.removeprefix(old))
            self._store.put(f"{new}/{PUSHED}", b"")
            self._store.delete(f"{new}/{INCOMPLETE}")
            self._remove(old)

    def delete(self, folder: Path) -> None:
        with self._reaching():
            self._remove(self._key(folder))

    def set_line(self, path: Path, key: str, fields: Mapping[str, Any] | None) -> None:
        with self._reaching():
            content = b""
            with suppress(FileNotFoundError):
                content = bytes(self._store.get(self._key(path)).bytes())
            self._store.put(self._key(path), with_line(content, key, fields))

    def put(self, path: Path, content: bytes) -> None:
        with self._reaching():
            self._store.put(self._key(path), content)

    def _copy_changes(self) -> None:
        """Files that belong together are put in place together, once they have stopped changing."""
        with self._lock, self._reaching():
            listed, before = self._list(None), self._listed
            now, copied, earlier = _units(listed), _units(self._copied), _units(listed if before is None else before)
            self._listed, gone = listed, [unit for unit in copied if unit not in now]
            # A promoted version arrives before its candidate goes.
            for unit in (*now, *gone):
                tags = now.get(unit, {})
                is_settled = unit.endswith(".toml") or f"{unit}/{PUSHED}" in tags or tags == earlier.get(unit, {})
                if tags != copied.get(unit) and (is_settled or (not tags and listed)):
                    self._replace(copied.get(unit, {}), tags)

    def _replace(self, old: Tags, new: Tags) -> None:
        parts = {key: self._own / f"{uuid.uuid4().hex}.part" for key, tag in new.items() if old.get(key) != tag}
        try:
            for key, part in parts.items():
                with part.open("wb") as file:
                    file.writelines(self._store.get(key).stream(2**22))
            for key, part in parts.items():
                (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
                part.replace(self.folder / key)
        finally:
            for part in self._own.glob("*.part"):
                part.unlink()
        for key in old.keys() - new.keys():
            (path := self.folder / key).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in path.parents[: key.count("/")]:
                    parent.rmdir()
        self._copied = {key: tag for key, tag in self._copied.items() if key not in old} | new
        (part := self._own / "tags.part").write_text(json.dumps(self._copied))
        part.replace(self._own / "tags.json")

    def _list(self, prefix: str | None) -> Tags:
        pages = self._store.list(prefix, chunk_size=1000)
        return {one["path"]: f"{one['e_tag']} {one['size']}" for page in pages for one in page}

    def _versions_in(self, home: Path) -> Iterator[int]:
        for key in self._list(self._key(home) or None):
            first, second, *_ = (*key.removeprefix(self._key(home)).lstrip("/").split("/"), "")
            if is_version(name := second if first in (CANDIDATES, WITHDRAWN) else first):
                yield int(name)

    def _remove(self, prefix: str) -> None:
        self._store.put(marker := f"{prefix}/{INCOMPLETE}", b"")
        for key in (*(self._list(prefix).keys() - {marker}), marker):
            self._store.delete(key)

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
    folders = {key.rpartition("/")[0] for key in tags}
    for key, tag in tags.items():
        *parents, _ = parts = key.split("/")
        # Some tools write an empty object for each folder.
        if key in folders or not {"", ".", ".."}.isdisjoint(parts) or WITHDRAWN in parents[:2]:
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
