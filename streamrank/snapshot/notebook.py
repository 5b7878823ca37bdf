"""The notebook view of a snapshot: a table with a bar for each interval."""

from html import escape

from streamrank.snapshot.records import Z95, Row

_BAR_TEMPLATE = (
    '<div style="width:12em"><div style="margin-left:{left:.1%};width:{width:.1%};min-width:2px;'
    'height:.5em;border-radius:.25em;background:#4c8fd6"></div></div>'
)
# These classes keep MathJax from typesetting an id that holds dollar signs.
_TABLE_TEMPLATE = '<table class="tex2jax_ignore mathjax_ignore"><caption>{}</caption>{}</table>'
_NOTES_TEMPLATE = '<pre class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">{}</pre>'


def render_table(caption: str, rows: list[Row], show_component: bool) -> str:
    """Render `rows` with their 95% intervals as an HTML table. `caption` is already escaped."""
    headings = ["rank", "item", "score", "95%", "", "rank range", "comparisons"]
    if show_component:
        headings.append("component")
    margins = [Z95 * (row.se or 0) for row in rows]
    intervals = [(row.score - m, row.score + m) for row, m in zip(rows, margins, strict=True)]
    axis_min = min((lower for lower, _ in intervals), default=0)
    axis_width = max((upper for _, upper in intervals), default=0) - axis_min or 1
    lines = ["".join(f"<th>{heading}</th>" for heading in headings)]
    for row, margin, (lower, upper) in zip(rows, margins, intervals, strict=True):
        left, width = (lower - axis_min) / axis_width, (upper - lower) / axis_width
        cells = (
            row.rank,
            escape(row.item),
            f"{row.score:+.3f}",
            "" if not row.se else f"±{margin:.3f}",
            _BAR_TEMPLATE.format(left=left, width=width),
            format_rank_range(row),
            f"{round(row.comparisons, 1):,}",
            row.component,
        )
        lines.append("".join(f"<td>{cell}</td>" for cell in cells[: len(headings)]))
    return _TABLE_TEMPLATE.format(caption, "".join(f"<tr>{line}</tr>" for line in lines))


def render_notes(lines: list[str]) -> str:
    """Render `lines` of unescaped text as preformatted HTML, or nothing if there are none."""
    return _NOTES_TEMPLATE.format(escape("\n".join(lines))) if lines else ""


def format_rank_range(row: Row) -> str:
    """Format the best and worst rank of `row`, such as "2–5"."""
    ends = dict.fromkeys(f"{rank:,}" for rank in (row.best_rank, row.worst_rank) if rank)
    return "–".join(ends)
