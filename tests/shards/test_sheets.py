"""A workbook reads as its sheets show it."""

import datetime
import zipfile

import openpyxl

from shards.text.sheets import read_sheets
from tests.shards.sets import texts_of

TYPED = [
    (0.15, "0%", "15%"),
    (4.5, '"$"#,##0.00', "$4.50"),
    (1234.5, "#,##0.00 [$€-407]", "1,234.50 €"),
    (2134, "00000", "02134"),
    (0.375, "h:mm AM/PM", "9:00 AM"),
    (True, "General", "TRUE"),
    (42, "General", "42"),
    (datetime.date(2025, 3, 4), "mmmm d, yyyy", "March 4, 2025"),
    (datetime.date(2025, 3, 4), "mm-dd-yy", "2025-03-04"),
    (datetime.datetime(2025, 3, 4, 9, 0, 30), "m/d/yy h:mm", "2025-03-04 09:00:30"),
]


def saved_book(book, folder):
    book.save(folder / "faq.xlsx")
    return folder / "faq.xlsx"


def test_typed_cells(tmp_path):
    book = openpyxl.Workbook()
    for row, cells in enumerate([("q", "a"), *((f"Ask {n}", value) for n, (value, _, _) in enumerate(TYPED))], 3):
        for column, value in enumerate(cells, 2):  # The table does not begin at A1.
            book.active.cell(row, column, value)
    for row, (_, number_format, _) in enumerate(TYPED, 4):
        book.active.cell(row, 3).number_format = number_format
    assert [answer for _, answer in texts_of(saved_book(book, tmp_path))] == [shown for _, _, shown in TYPED]


def test_merged_cells(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Our FAQ"], ["q", "a"], ["Open?", "At 7."], ["When?"], ["Hours?"], ["Dogs?", "Yes."], [], ["x", "y"]):
        book.active.append(row)
    for cells in ("A1:B1", "B3:B5", "A6:A7", "B6:B7"):
        book.active.merge_cells(cells)
    expected = [["Open?", "At 7."], ["When?", "At 7."], ["Hours?", "At 7."], ["Dogs?", "Yes."], ["x", "y"]]
    assert texts_of(saved_book(book, tmp_path)) == expected


def test_numbers_whose_format_is_lost_are_named(tmp_path, capsys):
    def text(value):
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    percent = '<table:table-cell office:value-type="percentage" office:value="0.15"/>'
    rows = (text("q") + text("a"), text("Dogs?") + text("Yes."), text("Discount?") + percent)
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "faq.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<office:body><table:table table:name="FAQ">{table}</table:table></office:body>')
    assert dict(read_sheets(tmp_path / "faq.ods"))["FAQ"][2] == ["Discount?", 0.15]
    assert "reads as 0.15: B3." in capsys.readouterr().err
