"""Find, read and write the files of a codebase."""

from __future__ import annotations

import collections
import contextlib
import fnmatch
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from tfgrad2.cli.porting import mentions, notebook, syntax
from tfgrad2.cli.porting.findings import Refusal

_SUFFIXES = (".py", ".ipynb")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "bin/activate_this.py", "Scripts/activate_this.py")
_SKIPPED = ("__pycache__", "node_modules", "site-packages")
_IMPORTS = (re.compile(rb"from [ \w.]+(?=import)"), re.compile(rb"import[ \t]*(?:\([^)]*|(?:.*\\\r?\n)*.*)"))


def find(paths: Iterable[Path], exclude: Sequence[str] = ()) -> list[Path]:
    """Each file once, in a stable order. A path that cannot be listed is kept, for `read` to report."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in _walk(path, exclude):
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _walk(path: Path, exclude: Sequence[str]) -> Iterator[Path]:
    if _is_excluded(path, exclude):
        return
    try:
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError:
        yield path
        return
    for entry in entries:
        child = path / entry.name
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            if entry.name not in _SKIPPED and not any(os.path.exists(child / m) for m in _ENVIRONMENT_MARKS):
                yield from _walk(child, exclude)
        elif entry.name.lower().endswith(_SUFFIXES) and not _is_excluded(child, exclude):
            yield child


def _is_excluded(path: Path, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches any run of the path's parts, counted from the working folder."""
    if not patterns:
        return False
    text = f"/{shown(path)}/"
    return any(fnmatch.fnmatch(text, f"*/{shown(Path(pattern)).strip('/')}/*") for pattern in patterns)


def shown(path: Path, root: Path | None = None) -> str:
    """The path from `root` or the working folder if it is inside it, with forward slashes."""
    absolute = Path(os.path.abspath(path))
    try:
        return absolute.relative_to(root or Path.cwd()).as_posix()
    except ValueError:
        return absolute.as_posix()


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def hides_package(name: str, path: Path) -> bool:
    """Whether `import name` in the file at `path` finds a module of the project, and not the package."""
    script = Path(os.path.abspath(path))
    root = _repository(script) or Path.cwd()
    folders = [script.parent, *(folder for folder in script.parents if root in (folder, *folder.parents))]
    return any(
        os.path.isfile(module) and module != script
        for folder in folders
        if not os.path.isfile(folder / "__init__.py")
        for module in (folder / f"{name}.py", folder / name / "__init__.py")
    )


def _repository(path: Path) -> Path | None:
    """The top folder of the git repository that holds `path`."""
    return next((f for f in Path(os.path.abspath(path)).parents if os.path.exists(f / ".git")), None)


def read(path: Path) -> bytes:
    limit = notebook.MAX_BYTES if is_notebook(path) else syntax.MAX_BYTES
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            os.listdir(path)  # Raises what kept `find` out.
        if not stat.S_ISREG(status.st_mode):
            raise Refusal("This is not a regular file.")
        if status.st_size > limit:
            raise Refusal(f"The file has {status.st_size:,} bytes, over the size limit of {limit:,}.")
        return path.read_bytes()
    except OSError as error:
        raise Refusal(f"Cannot read: {error.strerror}.") from None


class Codebase:
    """Answers questions about other files than the one being ported, by searching their text."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = dict.fromkeys(paths)
        self._absolute = set(map(os.path.abspath, paths))
        self._folders: set[Path] = set()
        self._repositories: set[Path] = set()
        self._has_idiom: dict[Path, bool] = {}
        self._scanned: set[Path] = set()
        self._by_imported_word: dict[bytes, set[Path]] = collections.defaultdict(set)

    def is_shared(self, name: str, path: Path) -> bool:
        """Whether a file whose imports lead to `path` mentions `name`."""
        return not is_notebook(path) and _is_mentioned(name, self._importers(path, self._around(path)))

    def is_rule(self, name: str, path: Path) -> bool:
        """Whether such a file also mentions an idiom, so that it may use the function as a gradient."""
        others = [] if is_notebook(path) else self._around(path)
        for other in set(others).difference(self._has_idiom):
            self._has_idiom[other] = bool(mentions.idioms(read_if_possible(other)))
        users = [other for other in others if self._has_idiom[other] and _is_mentioned(name, [other])]
        if set(users) <= {path}:
            return False
        links = [other for other in others if not is_notebook(other)]  # Nothing imports a notebook.
        return not self._importers(path, [*links, *users]).isdisjoint(users)

    def _around(self, path: Path) -> list[Path]:
        """The files of the run, the scripts beside `path`, and the files of its repository.

        So a file's findings do not depend on which others are named with it, as by pre-commit.
        """
        if path.parent not in self._folders:
            self._folders.add(path.parent)
            others = list(path.parent.glob("*.py"))
            root = _repository(path)
            if root is not None and root not in self._repositories:
                self._repositories.add(root)
                others += _walk(root, ())
            for other in others:
                if os.path.abspath(other) not in self._absolute:
                    self._absolute.add(os.path.abspath(other))
                    self._paths[other] = None
        return list(self._paths)

    def _importers(self, path: Path, others: Sequence[Path]) -> set[Path]:
        """The files that import `path`, directly or through each other. All of `others` are considered."""
        for other in set(others) - self._scanned:
            data = read_if_possible(other)
            statements = b" ".join(text for pattern in _IMPORTS for text in pattern.findall(data))
            for word in set(re.findall(rb"\w+", statements)):
                self._by_imported_word[word].add(other)
        self._scanned.update(others)
        found, pending = {path}, [path, path.resolve()]  # A link is imported under either name.
        for user in pending:  # The list grows.
            module = os.path.basename(os.path.abspath(user.parent)) if user.stem == "__init__" else user.stem
            new = self._by_imported_word[os.fsencode(module)] - found
            found |= new
            pending += new
        return found - {path}


def _is_mentioned(name: str, paths: Iterable[Path]) -> bool:
    mention = re.compile(rf"{name}\b(?<!\w{name})".encode())
    return any(mention.search(read_if_possible(path)) for path in paths)


def read_if_possible(path: Path) -> bytes:
    try:
        return read(path)
    except Refusal:
        return b""


def write(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that it always holds either the old bytes or the new."""
    target = Path(os.path.realpath(path))
    temporary = None
    try:
        status = target.stat()
        # Replacing a file needs only a writable folder, and the superuser may write anything.
        if not (status.st_mode & 0o222 and os.access(target, os.W_OK)):
            raise Refusal("The file is read-only, so it is left alone. Make it writable to port it.")
        handle, temporary = tempfile.mkstemp(dir=target.parent, prefix=".tfgrad2-")
        with os.fdopen(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(AttributeError, PermissionError):  # Windows; a file of another user.
            os.chown(temporary, status.st_uid, status.st_gid)
        shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise Refusal(f"Cannot write: {error.strerror}.") from None
    finally:
        if temporary is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
