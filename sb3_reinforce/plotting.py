"""Learning curves over seeds, and estimates with their intervals. Needs the ``[plot]`` extra."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sb3_reinforce import argument_checks as check

try:
    import pandas as pd
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install sb3-reinforce with its [plot] extra.", name=error.name) from error
from stable_baselines3.common.monitor import load_results

type Curve = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]


def plot_learning_curves(
    runs: Mapping[str, str | os.PathLike | Sequence[str | os.PathLike]],
    x: str = "steps",
    window: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean training return over seeds, in a band from the lowest seed to the highest.

    :param runs: For each label, one or more folders. Every folder in or below them that holds ``Monitor`` files
        is one seed, so ``logs/reinforce/CartPole-v1_1`` of the Zoo works.
    :param x: ``"steps"`` (of logged episodes), ``"episodes"`` or ``"seconds"``.
    :param window: Each seed's returns are averaged over this many episodes.
    :param ax: Where to draw; a new figure by default.
    """
    check.choice("x", x, ("steps", "episodes", "seconds"))
    check.count("window", window)
    curves = {label: [_read(folder, x, window) for folder in _seeds(label, folders)] for label, folders in runs.items()}
    return plot_curves(curves, x, "episode return", ax)


def _seeds(label: str, folders: Any) -> list[Path]:
    folders = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    found = [{file.parent for file in Path(folder).rglob("*monitor.csv")} for folder in folders]
    if not found or not all(found):
        raise ValueError(
            f"{label!r} needs Monitor files (*monitor.csv) in each of its folders: {list(map(str, folders))}."
        )
    return sorted(set().union(*found))


def _read(folder: Path, x: str, window: int) -> Curve:
    log: pd.DataFrame = load_results(str(folder))
    if log.empty:
        raise ValueError(f"The Monitor files in {folder} list no episode.")
    positions = {"steps": log.l.cumsum(), "episodes": np.arange(1, len(log) + 1), "seconds": log.t}[x]
    return np.asarray(positions), log.r.rolling(window, min_periods=1).mean().to_numpy()


def plot_curves(curves: Mapping[str, Sequence[Curve]], xlabel: str, ylabel: str, ax: Axes | None = None) -> Axes:
    """Draw the mean of each label's (x, y) curves in a band from the lowest to the highest, where all have data."""
    ax = ax or plt.subplots(layout="constrained")[1]
    lines = []
    for seeds in curves.values():
        grid = np.linspace(max(x[0] for x, _ in seeds), min(x[-1] for x, _ in seeds), 300)
        values = np.array([np.interp(grid, x, y) for x, y in seeds])
        lines += ax.plot(grid, values.mean(axis=0))
        if len(seeds) > 1:
            ax.fill_between(grid, values.min(0), values.max(0), color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    _legend(ax, lines, list(curves))
    return ax


def plot_estimates(
    estimates: Mapping[tuple[str, str], tuple[float, float, float]], xlabel: str, ax: Axes | None = None
) -> Axes:
    """Draw (value, low, high) on a log scale. A key's first part picks the colour, and its second the row."""
    ax = ax or plt.subplots(layout="constrained")[1]
    series, rows = (list(dict.fromkeys(names)) for names in zip(*estimates, strict=True))
    marks = []
    for number, name in enumerate(series):
        value, low, high = np.array([estimates.get((name, row), [np.nan] * 3) for row in rows]).T
        heights = np.arange(len(rows)) + 0.6 * ((number + 0.5) / len(series) - 0.5)
        marks.append(ax.errorbar(value, heights, xerr=[value - low, high - value], fmt="o", markersize=4))
    ax.set_yticks(range(len(rows)), rows, parse_math=False)
    ax.set(xscale="log", xlabel=xlabel, ylim=(len(rows) - 0.5, -0.5))
    ax.tick_params(axis="x", which="minor", labelbottom=False)  # they overlap
    _legend(ax, marks, series)
    return ax


def _legend(ax: Axes, handles: Sequence[Any], labels: list[str]) -> None:
    ax.grid(alpha=0.3)
    for text in ax.legend(handles, labels, fontsize="small").get_texts():
        text.set_parse_math(False)  # a "$" in a label is a dollar
