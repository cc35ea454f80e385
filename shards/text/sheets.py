"""The cells of a spreadsheet. A sheet is held in memory as a full grid, so its size is checked first."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from polyenc_core.errors import UserError, first_line
from shards.text.opening import open_bytes

MAX_UNPACKED_BYTES = 2**30
MAX_CELLS = 50_000_000
_CELL_NAME = re.compile(rb"""\sr=["']([A-Z]{1,8})(\d{1,12})["']""")


def _grid_size(xml: IO[bytes]) -> int:
    columns = rows = 0
    tail = b""
    while data := xml.read(2**20):
        names = _CELL_NAME.findall(tail + data)
        for letters in {letters for letters, _ in names}:
            columns = max(columns, sum((letter - 64) * 26**position for position, letter in enumerate(letters[::-1])))
        rows, tail = max([rows, *(int(row) for _, row in names)]), data[-32:]
    return columns * rows


def _check_size(content: bytes, path: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise _too_large(path)
        for name in archive.namelist():
            if "worksheets/" in name and _grid_size(archive.open(name)) > MAX_CELLS:
                raise UserError(
                    f"{path} has a sheet that spans more than the limit of {MAX_CELLS:,} cells. "
                    "Delete stray cells far from the table, or save it as CSV."
                )


def _too_large(path: Path) -> UserError:
    return UserError(
        f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB for a spreadsheet. "
        "Save it as CSV; or if it is a zip archive, unpack it first."
    )


def read_sheets(path: Path) -> Iterator[tuple[str, list[list[Any]]]]:
    """Each sheet's name and rows."""
    from python_calamine import CalamineWorkbook

    with open_bytes(path) as file:
        content = b"".join(file.read(2**20) for _ in range(MAX_UNPACKED_BYTES // 2**20))
        if file.read(1):
            raise _too_large(path)
    try:
        if content.startswith(b"PK"):
            _check_size(content, path)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for name in workbook.sheet_names:
            yield name, workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
    except (UserError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # A panic in calamine is no Exception.
        raise UserError(
            f"{path} is no spreadsheet that can be read ({first_line(error)}). If it is a zip archive, unpack it first."
        ) from None
