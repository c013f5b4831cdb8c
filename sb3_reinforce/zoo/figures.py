"""What becomes of the figures that the Zoo's plot scripts draw: a window, or files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from matplotlib import pyplot as plt
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends import BackendFilter, backend_registry
from matplotlib.figure import Figure

from sb3_reinforce import argument_checks as check
from sb3_reinforce.collecting.temporary_changes import Replaced

NOTHING_TO_PLOT = (
    "There is nothing to plot. Check the env's name (-e) and the folder of the logs (-f). plot_train needs a run with "
    "at least as many episodes as its window (-w, 100 by default), and for -y success an env that reports it. "
    "The others need runs with evaluations."
)


@contextmanager
def shown_or_saved(command: str, path: Path | None, display: bool) -> Iterator[None]:
    """The figures of this block go to ``path``. If there is none, they are shown if possible, and otherwise saved."""
    if path:
        path = path if path.suffix else path.with_suffix(".png")
        formats = FigureCanvasBase.get_supported_filetypes()
        check.choice("The suffix of --save", path.suffix.lower().removeprefix("."), formats)
    earlier = set(plt.get_fignums())
    try:
        with Replaced((plt, "show", lambda: None)):
            yield
        figures = [plt.figure(number) for number in plt.get_fignums() if number not in earlier]
        figures = [figure for figure in figures if any(ax.has_data() for ax in figure.axes)]
        if not figures:
            raise ValueError(NOTHING_TO_PLOT)
        if not path and display and _has_display():
            plt.show()
            return
        for figure, file in zip(figures, _files(path or _unused_path(command), figures), strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(file)
            print(f"Saved {file}")
    finally:
        for number in set(plt.get_fignums()) - earlier:
            plt.close(number)


def _has_display() -> bool:
    return plt.get_backend().lower() not in backend_registry.list_builtin(BackendFilter.NON_INTERACTIVE)


def _unused_path(command: str) -> Path:
    stems = (f"{command}_{number}" for number in count(1))
    return next(Path(f"{stem}.png") for stem in stems if not any(Path().glob(f"{stem}[-.]*")))


def _files(path: Path, figures: list[Figure]) -> list[Path]:
    """The first figure gets the path itself, and the others add their titles to it."""
    titles = (re.sub(r"\W+", "-", str(figure.get_label() or figure.number)) for figure in figures[1:])
    return [path, *(path.with_stem(f"{path.stem}-{title}") for title in titles)]
