"""A file's bytes as text, in one pass and in pieces of bounded size."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .documents import BYTE_ORDER_MARK, MAX_DOCUMENT_CHARACTERS, Notes, too_long

_PIECE_CHARACTERS = 1 << 20
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # how "surrogateescape" shows a byte that isn't UTF-8
_UTF8_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has accents one or two at a time. Cyrillic, Greek and East Asian code pages have long runs.
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{4}|(?:[\x81-\x84\x86-\x90\xa1-\xff][\x80-\x9f\xa1-\xff]){3}")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file, gzipped or not, whatever its name says."""
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            with gzip.open(file) as unpacked:
                yield unpacked
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"{path}: the gzip data is damaged ({error}). Copy or download it again."
            ) from None


def read_pieces(path: Path, notes: Notes) -> Iterator[str]:
    """Yield the file's lines with their own line ends. A very long line comes in several pieces."""
    with open_bytes(path) as file:
        encoding = _wide_encoding(file.peek(4096)[:4096])
        errors = "strict" if encoding else "surrogateescape"
        stream = io.TextIOWrapper(file, encoding or "utf-8", errors, newline="")
        line, settled = 1, encoding
        try:
            while piece := stream.readline(_PIECE_CHARACTERS):
                if "\0" in piece:
                    raise ValueError(
                        f"{path}, line {line}: a NUL byte, so this is not a text file. Save it as UTF-8 text."
                    )
                if not encoding and not piece.isascii():
                    piece, found = _decode_narrow(piece, settled, f"{path}, line {line}")
                    if found == "cp1252" and not settled:
                        notes.add("files read as Windows-1252", f"{path.name}, line {line}")
                    settled = found
                yield piece.removeprefix(BYTE_ORDER_MARK) if line == 1 else piece
                line += piece.endswith(("\n", "\r"))
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path}, line {line} or soon after: damaged {encoding} ({error.reason}). Save it as UTF-8."
            ) from None


def read_lines(path: Path, notes: Notes) -> Iterator[str]:
    """Yield whole lines with their own line ends."""
    line, number = "", 1
    for piece in read_pieces(path, notes):
        line += piece
        if len(line) > MAX_DOCUMENT_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        if line.endswith(("\n", "\r")):
            yield line
            line, number = "", number + 1
    if line:
        yield line


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its spaces, line ends and Latin letters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(1, len(head) // 20, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _decode_narrow(piece: str, settled: str | None, place: str) -> tuple[str, str]:
    """Decide between UTF-8 and Windows-1252 for a piece with non-ASCII bytes. A file must keep to one."""
    strays = len(_STRAY_BYTE.findall(piece))
    if not strays and settled != "cp1252":
        return piece, "utf-8"
    raw = piece.encode("utf-8", "surrogateescape")
    if not _OTHER_SCRIPT.search(raw) or settled == "utf-8":
        # Two Windows-1252 characters can be valid UTF-8 by chance, but not most of a line's.
        if settled == "utf-8" or len(_UTF8_CHARACTER.findall(piece)) >= strays:
            raise ValueError(
                f"{place}: the file mixes UTF-8 with another encoding, or is damaged. Mend this line and "
                "save the file as UTF-8."
            )
        try:
            return raw.decode("cp1252"), "cp1252"
        except UnicodeDecodeError:
            pass
    raise ValueError(
        f"{place}: the text is not UTF-8, UTF-16 or Windows-1252. Convert it, for example with "
        "`iconv -f ENCODING -t utf-8`."
    )
