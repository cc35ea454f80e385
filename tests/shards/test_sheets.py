"""A workbook reads as its sheets show it."""

import datetime
import io
import zipfile

import openpyxl
import pytest

from polyenc_core.errors import UserError
from tests.shards.sets import read, texts_of
from tests.shards.writers import workbook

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


def saved_ods(folder, last_cell):
    def text(value):
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    rows = (text("q") + text("a") + text("note"), text("Dogs?") + text("Yes."), text("Cats?") + text("No.") + last_cell)
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(folder / "faq.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<office:body><table:table table:name="FAQ">{table}</table:table></office:body>')
    return folder / "faq.ods"


def test_a_number_whose_format_is_lost_is_no_text(tmp_path):
    path = saved_ods(tmp_path, '<table:table-cell office:value-type="percentage" office:value="0.15"/>')
    assert texts_of(path) == [["Dogs?", "Yes."], ["Cats?", "No."]]
    with pytest.raises(UserError, match=r"line 3: the response is the number 0\.15.*save the file as \.xlsx"):
        texts_of(path, columns="response=note")


def test_merged_cells_that_cannot_be_read(tmp_path):
    with pytest.raises(UserError, match=r"merged over rows.*Save it as \.xlsx"):
        texts_of(saved_ods(tmp_path, '<table:table-cell table:number-rows-spanned="2"/>'))


def test_every_visible_tab_that_has_the_columns_is_read(tmp_path):
    tabs = {
        "Old": [["question", "answer"], ["cost?", "a lot"]],
        "Training": [["question", "answer"], ["cost?", "none"]],
        "Notes": [["Kept by the help desk"]],
        "Test drives": [["Our FAQ"], ["A", "Q"], ["today", "when?"]],
        "Billing": [["q", "a"], ["cards?", "yes"]],
    }
    book = openpyxl.load_workbook(io.BytesIO(workbook([], **tabs)))
    book["Old"].sheet_state = "hidden"
    _, documents, stats = read(path := saved_book(book, tmp_path))
    assert [document.texts for document in documents] == [["cost?", "none"], ["when?", "today"], ["cards?", "yes"]]
    assert stats.mappings[path].note == "read Training, Test drives, Billing, and not Notes, Old (hidden), Sheet"


def test_tabs_keep_their_conversations_and_lines_apart(saved):
    header = ["chat_id", "text"]
    tabs = {"May": [header, [1, "hi"], [1, "hello"]], "June": [header, [1, "bye"], [None, "lost"], [1, "see you"]]}
    _, documents, stats = read(saved(workbook([], **tabs)), max_bad_share=1)
    assert [document.texts for document in documents] == [["hi", "hello"], ["bye", "see you"]]
    assert "June, line 3: it has no conversation id" in stats.bad_lines[0]
