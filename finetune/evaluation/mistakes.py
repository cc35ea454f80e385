"""`polyenc evaluate --mistakes`: a table of the wrong answers, with the commonest confusions first."""

import csv
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.data.example_set import ExampleSet
from finetune.evaluation.scoring import Scores
from finetune.model.head_config import Calibration
from polyenc_core.console import log, printable
from polyenc_core.errors import writing
from polyenc_core.storage import replacing

# A spreadsheet takes a cell of a text file that starts so for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_OUT_OF_SCOPE = "(no answer)"
# An out-of-scope question is answered wrongly only if the model believes in its answer.
_BELIEVED = 0.5
Table = list[Sequence[object]]


class Mistake(NamedTuple):
    model: str
    line: int
    context: str
    right_answer: str
    given_answer: str
    confidence: float
    rank_of_right_answer: int | None


def mistake_in(example: Scores, examples: ExampleSet, model: str, calibration: Calibration) -> Mistake | None:
    """A tie with a wrong candidate is a mistake too."""
    row, candidates, scores, _ = example
    answers = len(examples.responses[row])
    wrong, right = scores[answers:], scores[:answers].max(initial=-np.inf)
    if not len(wrong) or not wrong.max() >= right:
        return None
    if (confidence := example.confidence(calibration)) < _BELIEVED and not answers:
        return None
    context = "\n".join(examples.strings(examples.contexts[row]))
    wanted = "\n".join(examples.strings(candidates[:answers])) or _OUT_OF_SCOPE
    given = examples.text(candidates[answers + wrong.argmax()])
    rank = int((wrong >= right).sum()) + 1 if answers else None
    return Mistake(model, int(examples.lines[row]), context, wanted, given, round(confidence, 3), rank)


def _tables(mistakes: list[Mistake]) -> dict[str, Table]:
    def confusion(mistake: Mistake) -> tuple[str, str, str]:
        return mistake.model, mistake.right_answer, mistake.given_answer

    counts = Counter(map(confusion, mistakes))
    ordered = sorted(mistakes, key=lambda row: (-counts[confusion(row)], confusion(row), -row.confidence, row[:3]))
    header = [name.replace("_", " ") for name in (*Mistake._fields, "times_confused")]
    confusions = ((*names, count) for names, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])))
    return {
        "Mistakes": [header, *((*row, counts[confusion(row)]) for row in ordered)],
        "Confusions": [("model", "right answer", "given answer", "times confused"), *confusions],
    }


def _write_workbook(tables: dict[str, Table], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    for name, rows in tables.items():
        sheet = workbook.create_sheet(name)
        sheet.freeze_panes = "A2"
        for letter, title in zip("ABCDEFGH", rows[0], strict=False):
            sheet.column_dimensions[letter].width = 50 if title in ("context", "right answer", "given answer") else 20
        for row in rows:
            cells = [WriteOnlyCell(sheet, printable(value) if isinstance(value, str) else value) for value in row]
            for cell in cells:
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # Not a formula or an error code, whatever it starts with.
            sheet.append(cells)
    workbook.save(path)


def _as_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(_FORMULA_STARTS) + printable(value)


def _write_text(rows: Table, delimiter: str, path: Path) -> None:
    # By the byte order mark, Excel knows UTF-8. Quotes keep a cell whole where it expects semicolons.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC).writerows(
            map(_as_text, row) for row in rows
        )


def write_mistakes(mistakes: list[Mistake], path: Path) -> None:
    tables, suffix = _tables(mistakes), path.suffix.lower()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as tmp_path:
        if suffix == ".xlsx":
            _write_workbook(tables, tmp_path)
        else:
            _write_text(tables["Mistakes"], "\t" if suffix == ".tsv" else ",", tmp_path)
    log(f"{path} lists {len(mistakes):,} mistakes, with the commonest confusions first.")
