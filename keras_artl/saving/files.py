"""Writes files so that a failure leaves the old ones whole, and other people's untouched."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

type AnyPath = str | os.PathLike[str]


@contextlib.contextmanager
def staged(path: AnyPath, marks: Sequence[str] = (), stale: Sequence[str] = ()) -> Iterator[Path]:
    """Yields a scratch path to write a file or a folder to, and moves the result to `path`.

    Args:
        path: Where the result belongs.
        marks: The files by which an earlier folder of this kind is known. In any other folder,
            nothing is replaced.
        stale: Files of such an earlier folder that must go even if none is written in their place.
    """
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(f"`filepath` must be a local path. Received: {os.fspath(path)!r}.")
    place = Path(path).resolve()
    # On the same file system as `place`, so that moving is renaming.
    nearest = next(folder for folder in (place, *place.parents) if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=nearest) as scratch:
        new = Path(scratch, "new", Path(path).name or "folder")
        new.parent.mkdir()
        yield new
        ours = all((place / mark).is_file() for mark in marks)
        if new.is_dir() and place.is_dir():
            moves = {place / f.relative_to(new): f for f in new.rglob("*") if f.is_file()}
        else:
            moves = {place if f == new else place.parent / f.name: f for f in new.parent.iterdir()}
        for old, written in moves.items():
            _check_replaceable(old, written, ours)
        gone = [place / name for name in stale if ours and place / name not in moves]
        _move(moves, gone, Path(scratch))


def _check_replaceable(old: Path, written: Path, ours: bool) -> None:
    linked = old.resolve() != old
    if linked or (old.exists() and not (ours and old.is_file() and written.is_file())):
        raise FileExistsError(
            f"{str(old)!r} is in the way, and is not part of a model saved there earlier. Nothing "
            "was written. Choose another path."
        )
    if old.exists():
        # A rename would replace a read-only file without a word.
        if not (os.access(old, os.W_OK) and old.stat().st_mode & 0o222):
            raise PermissionError(f"{str(old)!r} is read-only. Nothing was written.")
        shutil.copymode(old, written)


def _move(moves: dict[Path, Path], gone: list[Path], scratch: Path) -> None:
    """Makes all the moves or none. Several old files go first, so that no mixture can be loaded."""
    olds = [old for old in (*moves, *gone) if old.exists() and len(moves) > 1]
    with contextlib.ExitStack() as undo:
        for number, old in enumerate(olds):
            undo.callback(old.replace(scratch / str(number)).replace, old)
        for place, written in moves.items():
            for folder in reversed([f for f in place.parents if not f.exists()]):
                folder.mkdir(exist_ok=True)
                undo.callback(folder.rmdir)
            undo.callback(written.replace(place).replace, written)
        undo.pop_all()
