"""A file's bytes and lines, unpacked and decoded in one pass and in bounded memory."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

import chardet
from xopen import xopen

from hrope_hf.data.documents import BYTE_ORDER_MARK, MAX_DOCUMENT_CHARACTERS, Notes, ReadOptions, too_long

COMPRESSIONS = (".gz", ".xz", ".bz2", ".zst")
_BLOCK_BYTES = 1 << 16
# chardet scores no more than this. A stray byte beyond it is refused, and doesn't change the guess.
_SAMPLE_BYTES = 1 << 14
_LEAD_IN_BYTES = 16  # a whole number of UTF-32's units
# Besides the high bytes: the zeros of UTF-16 and UTF-32, and ISO-2022's shift.
_BEYOND_ASCII = re.compile(rb"[\0\x80-\xff]|\x1b\$")
_ENCODING_ADVICE = "name its encoding with --encoding (encoding= in Python)"


@dataclass(frozen=True)
class File:
    """One file, and how to read it."""

    path: Path
    name: str  # what its documents' ids are made from
    options: ReadOptions
    notes: Notes = field(default_factory=Notes)

    def unnoted(self) -> "File":
        """The same file, for a look ahead that shouldn't count anything twice."""
        return replace(self, notes=Notes())


def read_blocks(path: Path) -> Iterator[bytes]:
    """Yield the file's bytes, unpacked."""
    # Given a name, xopen would trust its suffix, which browsers leave on a download that they have unpacked.
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as packed, xopen(packed, "rb", threads=0) as file:
        try:
            yield from iter(partial(file.read, _BLOCK_BYTES), b"")
        except Exception as error:  # the decompressors' errors share no base
            raise ValueError(f"{path}: the data is damaged ({error}). Copy or download it again.") from None


def read_pieces(file: File) -> Iterator[str]:
    """Yield the file's lines with their own line ends. A line that crosses blocks comes in pieces."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=False)  # keeps a CRLF in one piece
    line = 1
    try:
        for text in chain(_decode(file), [None]):
            for piece in io.StringIO(line_ends.decode(text or "", final=text is None), newline=""):
                if "\0" in piece:
                    raise _not_text(f"{file.path}, line {line}: a NUL byte")
                yield piece.removeprefix(BYTE_ORDER_MARK) if line == 1 else piece
                line += piece.endswith(("\n", "\r"))
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise ValueError(
            f"{file.path}, line {line}: the file is damaged or mixes encodings ({error}). "
            f"Mend the line, or {_ENCODING_ADVICE}."
        ) from None


def read_lines(file: File) -> Iterator[str]:
    """Yield whole lines with their own line ends."""
    line, number = "", 1
    for piece in read_pieces(file):
        line += piece
        if len(line) > MAX_DOCUMENT_CHARACTERS:
            raise too_long(f"{file.path}, line {number}")
        if line.endswith(("\n", "\r")):
            yield line
            line, number = "", number + 1
    if line:
        yield line


def _decode(file: File) -> Iterator[str]:
    """ASCII tells nothing of an encoding, so chardet is shown the first lines that go beyond it."""
    blocks, encoding, block = read_blocks(file.path), file.options.encoding, b""
    if encoding is None:
        for block in blocks:
            is_plain = block.isascii() and b"\0" not in block and b"\x1b" not in block  # for speed
            # The second half of ISO-2022's shift may lie in the next block.
            if not is_plain and (found := _BEYOND_ASCII.search(block + b"$")):
                break
            yield block.decode("ascii")
        else:
            return
        block += next(blocks, b"")
        start = found.start() // _LEAD_IN_BYTES * _LEAD_IN_BYTES
        sample = b"".join(filter(_BEYOND_ASCII.search, block[start:].splitlines(keepends=True)))
        guess = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, prefer_superset=True, compat_names=False)
        if (encoding := guess["encoding"]) is None:
            raise _not_text(f"{file.path}: NUL bytes or other binary data")
        if not encoding.startswith("utf"):
            file.notes.add(f"files whose encoding was guessed as {encoding}", file.name)
    yield from codecs.iterdecode(chain([block], blocks), encoding)


def _not_text(cause: str) -> ValueError:
    return ValueError(f"{cause}, so this is not a text file. Save it as text, or {_ENCODING_ADVICE}.")
