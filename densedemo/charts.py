"""Draws charts as SVG that needs no script and no other file. The same figures give the same bytes."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

_COLOURS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #7f7f00 #6a3d9a #999999"
_STYLE = {
    "text.parse_math": False,  # A `$` in a user's label starts no formula.
    "svg.fonttype": "none",  # Text stays text, which the viewer draws in its own fonts.
    "svg.hashsalt": "densedemo",  # Without a salt, ids are random.
    "font.sans-serif": ["DejaVu Sans"],
    "axes.prop_cycle": cycler(color=_COLOURS.split()),
    "axes.formatter.useoffset": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}
_INCHES_PER_BAR = 0.28


def bars(title: str, rows: Sequence[tuple[str, int, float, float, float]]) -> str:
    """Returns a bar chart. Each row is a label, a colour's number, a value and the ends of its range."""
    labels, colours, values, least, most = zip(*rows, strict=True)

    def draw(axes: Axes) -> None:
        ranges = np.subtract(values, least), np.subtract(most, values)
        drawn = axes.barh(range(len(rows)), values, xerr=ranges, color=[f"C{n}" for n in colours])
        axes.bar_label(drawn, fmt="{:,.0f}", padding=6)
        _label_rows(axes, labels)

    return _svg(title, _INCHES_PER_BAR * len(rows), draw)


def stacked_bars(title: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    """Returns a chart with a bar for each row, which has milliseconds by the name of a part."""

    def draw(axes: Axes) -> None:
        ends = np.zeros(len(rows))
        for part in dict.fromkeys(part for row in rows.values() for part in row):
            widths = [row.get(part, 0) for row in rows.values()]
            last = axes.barh(range(len(rows)), widths, left=ends, label=part)
            ends = ends + widths
        axes.bar_label(last, [f"{end:,.1f} ms" for end in ends], padding=6)
        _label_rows(axes, list(rows))
        axes.legend(loc="upper center", bbox_to_anchor=(0.3, 0), ncols=3)

    return _svg(title, _INCHES_PER_BAR * len(rows), draw)


def lines(
    title: str,
    x_name: str,
    series: Mapping[str, Mapping[int, float | None]],
    dashed: str | None = None,
) -> str:
    """Returns a line chart. Each series has y by x, with None for a gap. `dashed` names one series."""

    def draw(axes: Axes) -> None:
        for name, points in series.items():
            values = np.array(list(points.values()), float)
            axes.plot(list(points), values, "--" if name == dashed else "-", label=name)
        axes.set_xlabel(x_name)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    return _svg(title, 2.6, draw)


def log_panels(
    title: str, x_name: str, panels: Mapping[str, Mapping[str, Mapping[int, float]]]
) -> str:
    """Returns line charts side by side, each with series of y by x.

    Both axes are logarithmic, so a y of 0 is left out.
    """

    def draw(frame: Axes) -> None:
        frame.set_axis_off()
        all_x = [x for series in panels.values() for points in series.values() for x in points]
        for i, (y_name, series) in enumerate(panels.items()):
            axes = frame.inset_axes((0.66 * i, 0, 0.54, 0.82), xlabel=x_name)
            axes.set_title(y_name, fontsize="medium", fontweight="normal")
            axes.set_xscale("log", base=2)
            axes.set_xlim(min(all_x) / 1.2, max(all_x) * 1.2)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            for name, points in series.items():
                shown = {x: y for x, y in points.items() if y > 0}
                axes.plot(list(shown), list(shown.values()), ".-", label=name)
            if any(y > 0 for points in series.values() for y in points.values()):
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:,g}")
                low, high = axes.get_ylim()
                axes.yaxis.set_minor_formatter("{x:,g}" if high < 10 * low else "")
        axes.legend()

    return _svg(title, 3.0, draw)


def curves(
    title: str,
    x_name: str,
    y_name: str,
    series: Mapping[str, Sequence[Sequence[float]]],
    dotted: bool,
) -> str:
    """Returns a square chart of curves through (x, y) points, over the diagonal."""

    def draw(axes: Axes) -> None:
        values = np.concatenate([np.ravel(points) for points in series.values()])
        ends = values.min(initial=0), values.max(initial=0)
        axes.plot(ends, ends, ":", color="#999999")
        for i, (name, points) in enumerate(series.items()):
            x, y = np.reshape(points, (-1, 2)).T
            axes.plot(x, y, "--" if i else "-", marker="." if dotted else "", label=name)
        axes.set(xlabel=x_name, ylabel=y_name)
        axes.legend(loc="lower right")

    return _svg(title, 2.9, draw, inches_wide=2.9)


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xticks=[], frame_on=False)


def _svg(
    title: str, inches_high: float, draw: Callable[[Axes], None], inches_wide: float = 5.5
) -> str:
    """Returns a drawing as an `<svg>` element. The plot has a fixed size, and labels add to that."""
    text = io.StringIO()
    with style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # Our font only measures the text.
        figure = Figure(figsize=(inches_wide, inches_high))
        axes = figure.add_axes((0, 0, 1, 1), title=title)
        draw(axes)
        for artist in axes.get_children():
            artist.set_clip_on(False)  # Clip paths go by id, and a page's charts share their ids.
        metadata = {"Title": title} | dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", bbox_inches="tight", metadata=metadata)
    return '<svg role="img"' + text.getvalue().partition("<svg")[2]
