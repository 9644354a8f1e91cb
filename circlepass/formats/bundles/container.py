"""What a format of bundles provides."""

from __future__ import annotations

import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from circlepass.errors import ModelError

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    IndexError,
    ValueError,
    TypeError,
    RuntimeError,
    OverflowError,
)


class Container(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: list[str] = []  # of its parts

    @staticmethod
    @abstractmethod
    def starts(head: bytes) -> bool: ...

    @abstractmethod
    def open(self, at: int) -> IO[bytes]: ...

    def check(self) -> None:  # noqa: B027
        """Raises if a part is damaged, where the format can tell."""

    @abstractmethod
    def write(self, file: BinaryIO, new: Mapping[int, Path]) -> None:
        """The same bundle, with these files in place of those parts."""

    @staticmethod
    @contextmanager
    def reading(label: str) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise ModelError(f'{label}: to read it, pip install "circlepass[litertlm]"') from None
        except OSError as error:
            raise ModelError(f"{label}: cannot unpack it: {error.strerror or error}") from None
        except _DAMAGE as error:
            raise ModelError(
                f"{label}: this ZIP archive or bundle is damaged or locked: {error}"
            ) from None
