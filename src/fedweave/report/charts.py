"""Charts, as the plain dictionaries that Plotly draws."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from fedweave.core.measures import Measure
from fedweave.report.findings import ALONE, IS_REFERENCE, POOLED, REFERENCES, Findings, has

Figure = dict[str, Any]

FEW = 24
"""Up to this many clients or classes are drawn one by one."""

# Okabe and Ito's colours, which stay apart for colour-blind readers, and then some of Paul Tol's.
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #882255 #999933 #332288 #44aa99 #aa4499 #ddcc77".split()  # noqa: SIM905
_OF_REFERENCES = {ALONE: ("#8a8a8a", "dot", "square-open"), POOLED: ("#222222", "dash", "diamond-open")}
_MOST_POINTS, _MOST_BARS, _LONGEST_NAME = 400, 150, 28


def as_text(name: object) -> str:
    """Plotly reads its labels as a kind of HTML."""
    text = str(name)
    return html.escape(text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…", quote=False)


class Charts:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._styles = {
            method: _OF_REFERENCES.get(method, (_COLOURS[at % len(_COLOURS)], "solid", "circle"))
            for at, method in enumerate(findings.methods)
        }

    def curves(self, x: str, y: str, x_title: str, y_title: str, window: int = 1) -> Figure:
        """Means over seeds and over a `window` of rounds, with the references' final figures as levels."""
        findings, traces = self._findings, []
        history = findings.history.filter(~IS_REFERENCE).drop_nulls(y)
        means = history.group_by("method", "round").agg(x=pl.col(x).mean(), y=pl.col(y).mean(), runs=pl.len())
        for method in findings.methods:
            own = means.filter(pl.col("method") == method).sort("round")
            own = own.filter(pl.col("runs") == pl.col("runs").max())  # a mean over fewer seeds would jump
            if len(own):
                own = own.with_columns(pl.col("y").rolling_mean(window, min_samples=1, center=True))
                own = own[np.unique(np.linspace(0, len(own) - 1, _MOST_POINTS, dtype=int))]
                traces.append(self._trace(method, own["x"], own["y"], "lines" if len(own) > 1 else "markers"))
            elif method in REFERENCES and has(final := findings.trials.filter(pl.col("method") == method), y):
                traces.append(self._trace(method, [means["x"].min(), means["x"].max()], [final[y].mean()] * 2, "lines"))
        return _figure(traces, x_title, y_title, hovermode="closest")

    def spread(self, measure: Measure) -> Figure:
        """The clients from the worst-served to the best, over all seeds."""
        traces, shares = [], np.linspace(0, 100, 201)
        for method in self._findings.methods:
            values = self._findings.clients.filter(pl.col("method") == method)[measure.name].drop_nulls().to_numpy()
            if len(values):
                levels = measure.sign * np.percentile(measure.sign * values, shares, method="inverted_cdf")
                traces.append(self._trace(method, shares, levels, "lines"))
        return _figure(traces, "clients, from the worst-served to the best (%)", measure.title)

    def dots(self, table: pl.DataFrame, title: str) -> Figure:
        """`table` has a column of names, and then one for each method. Each name gets a line of dots."""
        names, *columns = table.get_columns()
        offsets = np.linspace(-0.28, 0.28, len(columns)) if len(columns) > 1 else [0]
        labels = list(map(as_text, names))
        traces = [
            self._trace(column.name, column, np.arange(len(names)) + offset, "markers")
            | {"text": labels, "hoverinfo": "x+text+name"}
            for column, offset in zip(columns, offsets, strict=True)
        ]
        figure = _figure(traces, title, "", height=130 + len(names) * max(26, 9 * len(columns)), hovermode="closest")
        figure["layout"]["yaxis"] |= _named_axis(labels) | {"showgrid": False}
        figure["layout"]["shapes"] = [_band(at) for at in range(0, len(names), 2)]
        return figure

    def intervals(self, table: pl.DataFrame, value: str, margin: str, title: str) -> Figure:
        traces = [
            self._trace(row["method"], [row[value]], [at], "markers")
            | {"error_x": {"array": [row[margin]], "color": self._styles[row["method"]][0]}, "hoverinfo": "x+name"}
            for at, row in enumerate(table.iter_rows(named=True))
        ]
        figure = _figure(traces, title, "", height=90 + 32 * len(table), showlegend=False)
        figure["layout"]["yaxis"] |= _named_axis(list(map(as_text, table["method"])))
        return figure

    def label_mix(self) -> tuple[Figure, int]:
        """The clients in order of their largest class, and how many of them are drawn."""
        labels = self._findings.labels.with_columns(share=pl.col("rows") / pl.col("rows").sum().over("client"))
        totals = labels.group_by("class", maintain_order=True).agg(pl.col("rows").sum())
        common = set(totals.sort("rows", descending=True, maintain_order=True)["class"].head(len(_COLOURS)))
        classes = sorted(common, key=lambda name: (len(name) if name.isdigit() else 0, name))
        tops = labels.sort("share", descending=True, maintain_order=True).unique("client", keep="first")
        largest = tops.sort("class", "share", "client", descending=[False, True, False])["client"]
        few = len(largest) <= FEW
        chosen = largest.sort() if few else largest[np.unique(np.linspace(0, len(largest) - 1, _MOST_BARS, dtype=int))]
        rows = labels.filter(pl.col("client").is_in(chosen.to_list())).select("client", "class", "share").rows()
        shares = {name: dict.fromkeys(chosen, 0.0) for name in (*classes, *[None] * (len(totals) > len(classes)))}
        for client, name, share in rows:
            shares[name if name in common else None][client] += share
        names, (along, across) = list(map(as_text, chosen)), ("y", "x") if few else ("x", "y")
        traces = [
            {"type": "bar", along: list(range(len(names))), across: _rounded(list(own.values())), "hovertext": names}
            | {"name": "others" if name is None else as_text(name), "hoverinfo": f"{across}+text+name"}
            | {"marker": {"color": "#cccccc" if name is None else _COLOURS[at]}, "orientation": "h" if few else "v"}
            for at, (name, own) in enumerate(shares.items())
        ]
        titles = (
            ("share of training rows", "") if few else ("clients, by their largest class", "share of training rows")
        )
        figure = _figure(traces, *titles, barmode="stack", bargap=0.25 if few else 0, hovermode="closest")
        figure["layout"] |= {"height": 130 + 26 * len(names)} if few else {}
        figure["layout"][f"{along}axis"] |= _named_axis(names) if few else {"showticklabels": False, "showgrid": False}
        figure["layout"][f"{across}axis"] |= {"tickformat": ".0%", "hoverformat": ".0%", "range": [0, 1]}
        return figure, len(names)

    def _trace(self, method: str, x: Any, y: Any, mode: str) -> Figure:
        colour, dash, symbol = self._styles[method]
        style = {
            "line": {"color": colour, "dash": dash, "width": 2},
            "marker": {"color": colour, "symbol": symbol, "size": 9},
        }
        return {"type": "scatter", "name": as_text(method), "x": _rounded(x), "y": _rounded(y), "mode": mode} | style


def _rounded(values: Sequence[float | None]) -> list[float | None]:
    return [None if value is None or not np.isfinite(value) else float(f"{value:.6g}") for value in values]


def _named_axis(labels: list[str]) -> Figure:
    return {"tickvals": list(range(len(labels))), "ticktext": labels, "range": [len(labels) - 0.5, -0.5]}


def _band(at: int) -> Figure:
    sides = {"xref": "paper", "x0": 0, "x1": 1, "y0": at - 0.5, "y1": at + 0.5}
    return sides | {"type": "rect", "fillcolor": "rgba(0,0,0,0.04)", "line": {"width": 0}, "layer": "below"}


def _figure(traces: list[Figure], x_title: str, y_title: str, **layout: Any) -> Figure:
    def axis(title: str) -> Mapping[str, Any]:
        plain = {"automargin": True, "zeroline": False, "gridcolor": "#e8e8e8", "hoverformat": ".4~g"}
        return plain | {"title": {"text": html.escape(title, quote=False), "standoff": 8}}

    usual = {
        "height": 340,
        "margin": {"l": 10, "r": 14, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
    }
    return {"data": traces, "layout": usual | {"xaxis": axis(x_title), "yaxis": axis(y_title)} | layout}
