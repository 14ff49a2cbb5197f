"""Reads a requirements file, with the files that it includes. uv interprets the lines."""

import json
import re
import shutil
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from modelpool.runtime.sources.handler_code import files_in
from modelpool.runtime.sources.places import REQUIREMENTS

_MOST_FILES = 10_000
_COPIES = ".requirements"
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-(?P<short>[rc])|--(?P<long>r)equirement\b|--constraint\b)[\s=]*(?P<path>(?!.*://).+)")
# A wheel or a project on disk, or a folder of wheels. Whatever follows its path begins with `[`, `;` or `--`.
_LOCAL = re.compile(
    r"(?P<before>(?:-f|--find-links)[\s=]*"
    r"|(?:(?:-e|--editable)[\s=]*|[\w.\[\], -]+@\s*)?(?=[./]|file:|[^-\s]\S*[/\\]|\S+\.whl))"
    r"(?:file:(?://)?)?(?P<path>(?!\S*://).+?)(?P<after>\s*(?:[\[;].*|\s--.*)?)"
)
_CREDENTIALS = re.compile(r"(?<=://)(?!git@)(?:[^\s/]+|[^\s/:]+:(?!\d+/)\S+?)@")  # a password may hold a slash


@dataclass
class Requirements:
    """Lines with no comments and no includes. Paths in them lead to the copies that `write` makes."""

    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """Those that were read, or that couldn't be."""
    copies: dict[str, Path] = field(default_factory=dict)
    """The files of local packages, by where their copies go."""
    problem: str | None = None

    def write(self, folder: Path) -> Path:
        """A requirements file that needs nothing outside the folder."""
        (folder / _COPIES).mkdir(exist_ok=True)
        for name, file in self.copies.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
        (folder / _COPIES / "constraints.txt").write_text("\n".join([*self.constraints, ""]), "utf-8")
        (folder / REQUIREMENTS).write_text("\n".join([*self.lines, f"-c {_COPIES}/constraints.txt\n"]), "utf-8")
        return folder / REQUIREMENTS

    def _read(self, path: Path, into: list[str], top: Path, outer: tuple[Path, ...] = ()) -> None:
        self.files.append(path)
        try:
            if path.resolve() in outer or not path.is_file():
                raise ValueError("it includes itself" if path.is_file() else "there is no such file")
            content = path.read_bytes()
            text = "\n".join(content.decode(json.detect_encoding(content)).splitlines())  # PowerShell writes UTF-16
        except (OSError, ValueError) as error:
            self.problem = f"{path.name} can't be read: {getattr(error, 'strerror', error)}"
            return
        text = "\n".join(_COMMENT.sub("", line) for line in text.split("\n")).replace("\\\n", " ")
        for line in filter(None, (" ".join(line.split()) for line in text.split("\n"))):
            if found := _INCLUDE.fullmatch(line):
                kind = into if "r" in (found["short"], found["long"]) else self.constraints
                self._read(path.parent / _as_path(found["path"]), kind, top, (*outer, path.resolve()))
            elif (found := _LOCAL.fullmatch(line)) and (local := top / _as_path(found["path"])).exists():
                into.append(f"{found['before']}./{self._copy_of(local)}{found['after']}")
            else:
                into.append(line)

    def _copy_of(self, local: Path) -> str:
        place = f"{_COPIES}/{len(self.copies)}"
        if not local.is_dir():
            self.copies[place := f"{place}/{local.name}"] = local
        for file in islice(files_in(local), _MOST_FILES) if local.is_dir() else ():
            self.copies[f"{place}/{file.relative_to(local)}"] = file
        return place


def read_requirements(path: Path | None) -> Requirements:
    requirements = Requirements()
    if path is not None:
        requirements._read(path, requirements.lines, path.parent)
    return requirements


def package_of(line: str) -> str | None:
    """The package that a line names, in its normal spelling."""
    found = re.match(r"[a-z0-9][\w.-]*(?=\s*(?:[\[<>=!~;@(]|--|$))", line.lower())
    return re.sub(r"[-_.]+", "-", found[0]) if found else None


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def _as_path(text: str) -> str:
    return text.strip("\"'").replace("\\", "/")
