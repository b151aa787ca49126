"""The main findings in a few lines: for the top of the page, and for the terminal."""

import textwrap

from hrope_hf.analysis.paragraphs.pooled import PooledResult
from hrope_hf.results.effects import EditResult
from hrope_hf.results.estimates import describe_estimate
from hrope_hf.results.paragraphs.depth import DepthResult
from hrope_hf.results.results_file import Results

from .answer import Answer, answers
from .blocks import Cell, Number, Table, Verdict
from .findings import Findings
from .sections.paragraphs.depth import depth_table, labelled_depths
from .sections.paragraphs.edits import edit_name, edit_table
from .sections.paragraphs.gaps import gap_table

_MOST_LINES = 30
_ANSWERED = ("loss", "loss_long", "substitute")
_WIDTH = 110


def headlines(findings: Findings) -> list[tuple[str, str, Number, str]]:
    """(corpus, model, depth, what the checks allow one to claim), with every model on the text's labels."""
    depths = findings.averaged(DepthResult, "depth_text") or findings.averaged(DepthResult, "depth")
    return [
        (corpus, model, Number(result.depth, result.interval), _claim(result))
        for corpus, model, result in depths
    ]


def _claim(result: DepthResult) -> str:
    if result.depth is None:
        reason = result.reason or ""
        return reason[:1].upper() + reason[1:]
    if not result.has_compression:
        dip = " The curve does have a well's shape at matched distances." if result.has_well else ""
        return f"No compression is shown: at no k is the whole band below both zero and the floor.{dip}"
    shape = {
        True: "and a well at matched distances",
        False: "but no well is shown at matched distances",
        None: "with too little data to check for a well",
    }[result.has_well]
    floor = describe_estimate(result.floor.get(result.depth_at or 0), None)
    return f"Compression, deepest at k = {result.depth_at}, {shape}. Position alone gives {floor} there."


def summary_text(results: Results) -> str:
    """Depths, gaps and effects in columns, other results in a line, and last, still in view, the answers."""
    findings = Findings(results)
    tables = [
        (depth_table(findings), ("Documents", "Interval over")),
        (gap_table(findings), ("Interval over",)),
        (edit_table(findings), ("Sites skipped", "Interval over")),
    ]
    found = answers(findings)
    parts = [_as_text(table, left_out) for table, left_out in tables if table.rows]
    lines = [
        f"{corpus}, {model}: depth ({labels} labels) is not identifiable: {result.reason}"
        for corpus, model, labels, result in labelled_depths(findings)
        if result.depth is None
    ]
    lines += [
        f"{corpus}, {model}: {edit_name(result)} is not identifiable: {result.reason}"
        for corpus, model, result in findings.averaged(EditResult)
        if result.effect is None
    ]
    others = [
        f"{findings.title(run)}, {name}: {result.describe()}"
        for run in findings.runs
        for name, result in run.results.items()
        if not isinstance(result, DepthResult | EditResult | PooledResult)
        and not (name in _ANSWERED and found and run.variant)
    ]
    lines += others if len(others) <= _MOST_LINES else [f"{len(others)} other results are in the report."]
    measured = [*findings.averaged(DepthResult), *findings.averaged(EditResult)]
    if covers := sorted({result.uncertainty for _, _, result in measured}):  # type: ignore[attr-defined]
        lines.append(f"Brackets are 95% intervals over {', or '.join(covers)}.")
    return "\n\n".join(filter(None, [*parts, "\n".join(map(_cell_text, lines)), *map(_answer_text, found)]))


def _answer_text(answer: Answer) -> str:
    def wrapped(text: str, indent: str) -> str:
        return textwrap.fill(_cell_text(text), _WIDTH, initial_indent=indent, subsequent_indent=indent)

    lines = [
        wrapped(f"Does structure help on {answer.corpus}? ({answer.model})", ""),
        wrapped(answer.conclusion, ""),
    ]
    for finding in answer.findings:
        lines += [wrapped(f"{finding.question} {finding.verdict}.", "  "), wrapped(finding.detail, "      ")]
    return "\n".join([*lines, *(wrapped(step, "") for step in answer.next_steps)])


def _as_text(table: Table, left_out: tuple[str, ...]) -> str:
    kept = [index for index, name in enumerate(table.columns) if name not in left_out]
    rows = [[_cell_text(row[index]) for index in kept] for row in [table.columns, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell_text(cell: Cell) -> str:
    if isinstance(cell, Number):
        return f"{cell.text} {cell.bounds}".rstrip()
    if isinstance(cell, Verdict):
        return cell.text
    # A name must not move the cursor, and a Windows console may lack the minus sign.
    text = "" if cell is None else str(cell).replace("−", "-")
    return "".join(character if character.isprintable() else " " for character in text)
