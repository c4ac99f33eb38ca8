"""Output for a person who is watching: a live bar in a terminal, and plain lines anywhere else.

The watcher may leave, as `head` does after its lines and a terminal does when its connection drops. The work goes on.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn
lazy from rich.table import Column


class Screen:
    """Lines of text, and one bar below them. A `transient` bar is erased when it is closed."""

    def __init__(self, *, enabled: bool = True, stderr: bool = False, transient: bool = False) -> None:
        self._console = _Console(
            markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not enabled, stderr=stderr
        )
        self._transient = transient
        self._bar: Progress | None = None

    @property
    def is_live(self) -> bool:
        return self._console.is_interactive

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)

    def progress(self, lead: str, rest: str, completed: int, total: int | None) -> None:
        """`lead` goes before the bar. `rest` goes after it, and is cut short in a narrow terminal."""
        if not self.is_live:
            self.say(f"{lead}  {rest}")
            return
        if self._bar is None:
            columns = (
                TextColumn("{task.description}", style="bold", markup=False),
                BarColumn(bar_width=12),
                TextColumn("{task.fields[rest]}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
            )
            self._bar = Progress(
                *columns, console=self._console, auto_refresh=False, expand=True, transient=self._transient
            )
            self._bar.add_task(lead, total=total, rest=rest)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=lead, completed=completed, rest=rest, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


@contextmanager
def expendable_output() -> Iterator[None]:
    """Inside, every `print` is as safe as a `Screen`: one in a user's reward or environment too."""
    stdout, stderr = (_Expendable(stream) if stream else None for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            # Python flushes these as it exits, and exits with 120 if that fails.
            for stream in filter(None, (stdout, stderr)):
                stream.flush()


class _Expendable:
    """A text stream that discards what it is given from its first failed write on."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._discard()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._discard()

    def _discard(self) -> None:
        """Points the descriptor at the null device, and with it the other standard one if both went the same way."""
        with suppress(OSError), open(os.devnull, "w") as null:
            lost = self._stream.fileno()
            for descriptor in {lost, *(each for each in (1, 2) if os.path.sameopenfile(each, lost))}:
                os.dup2(null.fileno(), descriptor)


class _Console(Console):
    """rich's own console exits on a broken pipe, and raises on any other failed write."""

    @property  # type: ignore[misc]
    def file(self) -> Any:
        return _Expendable(super().file)
