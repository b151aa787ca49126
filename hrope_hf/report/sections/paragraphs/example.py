"""The single example: attention before and after an intervention, drawn on the text."""

import re

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.colors import LogNorm, to_hex
from matplotlib.figure import Figure

from hrope_hf.analysis.paragraphs.example import ExampleResult
from hrope_hf.report.blocks import Cell, Chart, Section, Table
from hrope_hf.report.drawing import colour_bar, draw_map, label, panels
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.report.seeds import by_model, row_name

# Styles are inline, since a notebook has no style sheet of ours.
_PANEL = Markup(
    '<div style="flex:1 1 16rem;min-width:0"><b>{title}</b> <small>{scale}</small>'
    '<div style="white-space:pre-wrap;overflow-wrap:anywhere;unicode-bidi:plaintext;margin-top:4px;'
    'padding:8px;border:1px solid #e4e7eb;background:#fff;color:#1f2933;font-size:14px;line-height:1.7">'
    "{text}</div></div>"
)
_TOKEN = Markup('<span title="{hint}" style="background:{colour}{mark}">{text}</span>')
_EDITED = ";border-bottom:2px solid #1f2933"
_QUERY = ";font-weight:700"
_READING = (
    "Each token is shaded by the share of attention that the bold tokens give it, averaged over layers and "
    "heads. Underlined tokens have edited coordinates. The first token is an attention sink, and is left out "
    "of the scale. Point at a token for its figures."
)
# Control codes, and the marks that would reorder the text around them.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _shares(result: ExampleResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What the queries give each token before and after, and the log of their ratio: [T] each."""
    before, after = (
        attention[slice(*result.queries)].mean(0, np.float64) for attention in (result.before, result.after)
    )
    return before, after, _log_ratio(before, after)


def _log_ratio(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.log(np.divide(after, before, out=np.ones_like(after), where=(before > 0) & (after > 0)))


def text_view(result: ExampleResult) -> Markup:
    """The text three times over: shaded by attention before, by attention after, and by the change."""
    before, after, change = _shares(result)
    most = max(before[1:].max(initial=1e-9), after[1:].max(initial=1e-9))
    # A floor, so that rounding is not stretched into colour.
    widest = max(np.abs(change[1:]).max(initial=0), 0.01)
    # Only the light part of each colour map, on which dark text can be read.
    shadings = [
        ("Before", f"darkest is {most:.1%}", colormaps["Blues"](0.6 * np.minimum(before / most, 1))),
        ("After", "the same scale", colormaps["Blues"](0.6 * np.minimum(after / most, 1))),
        (
            "Change",
            f"in logs: red +{widest:.2f}, blue −{widest:.2f}",
            colormaps["RdBu_r"](0.5 + 0.3 * np.clip(change / widest, -1, 1)),
        ),
    ]
    edited = (result.coordinates != result.edited_coordinates).any(1)
    columns = []
    for title, scale, colours in shadings:
        tokens = [
            _TOKEN.format(
                hint=f"token {at}: {before[at]:.2%} before, {after[at]:.2%} after",
                colour=to_hex(colours[at]) if at and before[at] else "none",
                mark=_EDITED * bool(edited[at]) + _QUERY * (at in range(*result.queries)),
                text=_HIDDEN.sub("\ufffd", text),
            )
            for at, text in enumerate(result.tokens)
        ]
        columns.append(_PANEL.format(title=title, scale=scale, text=Markup().join(tokens)))
    view = Markup('<p class="reading">{}</p><div style="display:flex;flex-wrap:wrap;gap:12px">{}</div>')
    return view.format(_READING, Markup().join(columns))


@register_plot(ExampleResult)
def plot_example(result: ExampleResult) -> Figure:
    figure, grid = panels(1, 3, width=3.5, height=2.9, sharey=True)
    hidden = result.before <= 0
    seen = result.before[~hidden]
    norm = LogNorm(min(np.quantile(seen, 0.01), 0.1), 1)
    for title, attention, axes in zip(
        ("Before", "After"), (result.before, result.after), grid[0], strict=False
    ):
        image = draw_map(axes, np.where(hidden, np.nan, attention), cmap="Blues", norm=norm)
        label(axes, title, "key token", "query token" if title == "Before" else "")
    colour_bar(figure, image, [*grid[0, :2]], "attention")
    change = _log_ratio(result.before, result.after)
    widest = max(np.abs(change).max(), 0.01)
    image = draw_map(grid[0, 2], np.where(hidden, np.nan, change), cmap="RdBu_r", vmin=-widest, vmax=widest)
    label(grid[0, 2], "Change", "key token")
    colour_bar(figure, image, [grid[0, 2]], "change in log attention")
    return figure


def _edit_in_words(result: ExampleResult) -> str:
    if result.edited_text is not None:
        return (
            f"The edit: a text-level {result.intervention.steps[0].action}, which changes tokens too. "
            f"Those that both texts have are shown. Measured: {result.describe()}."
        )
    steps = [
        f"{step.action} the {step.level} of tokens {step.start} to {(step.stop or len(result.tokens)) - 1}"
        + {"relabel": f" as {step.value}", "shift": f" by {step.value}"}.get(step.action, "")
        for step in result.intervention.steps
    ]
    return f"The edit: {', then '.join(steps)}. Measured: {result.describe()}."


def _token_table(name: str, result: ExampleResult) -> Table:
    before, after, _ = _shares(result)
    places = np.concatenate([result.coordinates[:, :2], result.edited_coordinates[:, :2]], axis=1).tolist()
    rows: list[list[Cell]] = [
        [at, text, *places[at], float(before[at]), float(after[at])] for at, text in enumerate(result.tokens)
    ]
    columns = ["Position", "Token", "Paragraph", "Sentence", "Edited paragraph", "Edited sentence"]
    reading = (
        "The coordinates that the model was given, and each token's share of the bold tokens' attention."
    )
    return Table(name, "Token by token", reading, [*columns, "Before", "After"], rows, folded=True)


@register_section(80, ExampleResult)
def sections(findings: Findings) -> list[Section]:
    blocks: list[Table | Chart | str] = []
    for number, ((corpus, model), seeds) in enumerate(by_model(findings, ExampleResult).items(), 1):
        # Seeds' attention maps are not averaged: an example is one model's.
        result, name = seeds[0], f"example {number}"
        title = row_name(findings, corpus, model) + ", first seed" * (len(seeds) > 1)
        reading = "Every query against every key. Rows before the edit can't change."
        blocks += [
            Markup("<h3>{}</h3>").format(title),
            _edit_in_words(result),
            text_view(result),
            Chart(name, f"Attention maps of {title}", reading, plot_example(result)),
            _token_table(name, result),
        ]
    return [Section("A single example", blocks)] if blocks else []
