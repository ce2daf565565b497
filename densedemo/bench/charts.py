"""Small SVG charts that need no script and no other file."""

from collections.abc import Sequence
from html import escape

_COLOURS = [
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#7f7f00",
    "#6a3d9a",
    "#999999",
]
_WIDTH, _LABELS, _ROW = 900, 400, 24
_PLOT = _WIDTH - _LABELS - 110


def _svg(title: str, height: int, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'font-family="sans-serif" font-size="13"><title>{escape(title)}</title>'
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>'
        f'<text x="8" y="20" font-weight="bold" font-size="15">{escape(title)}</text>{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: int) -> str:
    fill = _COLOURS[colour % len(_COLOURS)]
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def _line(points: Sequence[tuple[float, float]], stroke: str, dashed: bool = False) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    dashes = ' stroke-dasharray="5 4"' if dashed else ""
    return f'<polyline points="{path}" fill="none" stroke="{stroke}" stroke-width="1.6"{dashes}/>'


def bars(title: str, rows: Sequence[tuple[str, int, float, float, float]]) -> str:
    """Rows are (label, colour, value, least, most)."""
    scale, parts = _PLOT / max(row[4] for row in rows), []
    for i, (label, colour, value, least, most) in enumerate(rows):
        y = 36 + i * _ROW
        parts += [
            _text(_LABELS - 8, y + 13, label, "end"),
            _box(_LABELS, y, value * scale, 17, colour),
            _line([(_LABELS + least * scale, y + 8.5), (_LABELS + most * scale, y + 8.5)], "#222"),
            _text(_LABELS + most * scale + 6, y + 13, f"{value:,.0f}"),
        ]
    return _svg(title, 44 + len(rows) * _ROW, parts)


def stacks(title: str, rows: Sequence[tuple[str, dict[str, float]]]) -> str:
    scale, parts = _PLOT / max(sum(values.values()) for _, values in rows), []
    for i, (label, values) in enumerate(rows):
        x, y = float(_LABELS), 36 + i * _ROW
        parts.append(_text(x - 8, y + 13, label, "end"))
        for colour, value in enumerate(values.values()):
            parts.append(_box(x, y, value * scale, 17, colour))
            x += value * scale
        parts.append(_text(x + 6, y + 13, f"{sum(values.values()):,.1f} ms"))
    top = 48 + len(rows) * _ROW
    for i, name in enumerate(rows[0][1]):
        x, y = 8 + i % 5 * 180, top + i // 5 * 20
        parts += [_box(x, y, 12, 12, i), _text(x + 17, y + 11, name)]
    return _svg(title, top + 46, parts)


def lines(
    title: str, x_name: str, series: dict[str, list[tuple[float, float]]], dashed: str | None = None
) -> str:
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    left, right, top, bottom = 60, 480, 40, 250

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = (
            (x - min(xs)) / (max(xs) - min(xs) or 1),
            (y - min(ys)) / (max(ys) - min(ys) or 1),
        )
        return left + across * (right - left), bottom - up * (bottom - top)

    parts = [_line([(left, top), (left, bottom), (right, bottom)], "#888")]
    for i in range(5):
        y = min(ys) + (max(ys) - min(ys)) * i / 4
        parts.append(_text(left - 6, place(xs[0], y)[1] + 4, f"{y:.3f}", "end"))
    for x in sorted({round(min(xs) + (max(xs) - min(xs)) * i / 4) for i in range(5)}):
        parts.append(_text(place(x, ys[0])[0], bottom + 17, f"{x:,}", "middle"))
    parts.append(_text((left + right) / 2, bottom + 36, x_name, "middle"))
    for i, (name, points) in enumerate(series.items()):
        colour, y = _COLOURS[i % len(_COLOURS)], top + 6 + i * 19
        parts.append(_line([place(*point) for point in points], colour, name == dashed))
        parts += [
            _line([(right + 16, y), (right + 36, y)], colour, name == dashed),
            _text(right + 42, y + 4, name),
        ]
    return _svg(title, max(bottom + 46, top + 19 * len(series) + 10), parts)
