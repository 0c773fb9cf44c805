"""A run's plot, from a process that loads Matplotlib on the core that torch's import leaves idle.

Loading it in the training process would hold up all threads for a quarter of a second.
"""

import io
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stability_gap.runs import store
from stability_gap.utils.machine import cores


def plot(run: store.Run) -> None:
    """Draw the run's plot, unless it has one."""
    if not (run.folder / store.PLOT).exists():
        from stability_gap.reporting.plots import plot_run, save

        title = run.folder.name.rpartition("_")[0]
        save(plot_run(run.curves, title, run.probes), run.folder / store.PLOT)


@contextmanager
def plotter() -> Iterator[Callable[[store.Run], None]]:
    """Yield a quicker `plot`, for one run. If the process fails, that plots by itself."""
    process = None
    if cores() > 1 and "torch" not in sys.modules:
        with suppress(OSError):
            command, quiet = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)

    def hand_over(run: store.Run) -> None:
        if process:
            process.communicate(pickle.dumps(run.folder.absolute()))
        plot(run)

    try:
        yield hand_over
    finally:
        if process and process.poll() is None:
            process.kill()
            process.communicate()


def _serve() -> None:
    from matplotlib.figure import Figure

    import stability_gap.reporting.plots  # noqa: F401

    figure = Figure()  # The first drawing loads fonts and codecs.
    figure.subplots().set_title("0")
    figure.savefig(io.BytesIO(), format="png")
    with suppress(EOFError):  # The run was killed.
        plot(store.read_run(pickle.load(sys.stdin.buffer)))
    os._exit(0)  # The run is waiting, and nothing is left to clean up.


if __name__ == "__main__":
    _serve()
