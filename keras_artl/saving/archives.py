"""Keras's own files, written safely and checked for damage."""

import io
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_artl.saving.files import AnyPath, staged

# HDF5 lets a file begin with 512 bytes of its writer's own. Ours hold a checksum of the rest.
_SEAL, _SEAL_SIZE = b"keras_artl crc32 ", 512
_WEIGHTS = "model.weights.h5"


class DamagedFileError(OSError, ValueError):
    """An `OSError`, so that `BackupAndRestore` falls back on its second checkpoint."""


class _InMemory(io.BytesIO):
    """Passes for a path with Keras. HDF5 crashes the process when a write of its own fails."""

    def __str__(self) -> str:
        return _WEIGHTS


def save(write: Callable[..., None], path: AnyPath, overwrite: bool, zipped: bool | None) -> None:
    """Runs Keras's `save` so that a failure leaves the previous file whole."""
    if "://" in str(path):
        return write(path, overwrite=overwrite, zipped=zipped)
    if str(path).endswith(".keras") == (zipped is False):
        raise ValueError(
            f"`filepath` must end in `.keras`, unless `zipped=False`. Received: {str(path)!r}."
        )
    if _may_write(path, overwrite):
        with staged(path, [_WEIGHTS] if zipped is False else []) as new:
            archive = new.with_name(f"{new.name}.keras") if zipped is False else new
            write(str(archive))
            if zipped is False:
                with zipfile.ZipFile(archive) as zipped_file:
                    zipped_file.extractall(new)
                archive.unlink()
    return None


def save_weights(write: Callable[..., None], path: AnyPath, overwrite: bool) -> None:
    """Runs Keras's `save_weights` as safely, and seals the file with a checksum."""
    if "://" in str(path) or not str(path).endswith(".weights.h5"):
        write(path, overwrite=overwrite)
    elif _may_write(path, overwrite):
        write(memory := _InMemory())
        with staged(path) as new, new.open("wb") as file:
            file.writelines([_seal(memory.getbuffer()), memory.getbuffer()])


def check(path: AnyPath) -> None:
    """Refuses a local file that was cut short or changed after it was saved."""
    file = Path(path)
    if not file.is_file():
        return
    if file.suffix == ".keras":
        try:
            with zipfile.ZipFile(file) as archive:
                whole = archive.testzip() is None
        except zipfile.BadZipFile:
            whole = False
    elif file.suffix == ".h5":
        with file.open("rb") as stream:
            head = stream.read(_SEAL_SIZE)
            whole = head.startswith(b"\x89HDF") or head == _seal(stream.read())
    else:
        return
    if not whole:
        raise DamagedFileError(
            f"{str(path)!r} is damaged: it was truncated or changed after it was saved."
        )


def load_model(filepath: AnyPath, **kwargs: Any) -> Any:
    """As `keras.saving.load_model`, which calls a truncated file "not found". This says why."""
    check(filepath)
    return keras.saving.load_model(filepath, **kwargs)


def _seal(body: bytes | memoryview) -> bytes:
    return (_SEAL + b"%08x" % zlib.crc32(body)).ljust(_SEAL_SIZE, b"\0")


def _may_write(path: AnyPath, overwrite: bool) -> bool:
    asked = not overwrite and Path(path).exists()
    return not asked or input(f"{path} already exists. Overwrite it? [y/n] ").strip() in ("y", "Y")
