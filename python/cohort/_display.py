"""Shows the trainer's messages: as lines on standard error, and in a notebook with a bar and the report."""

import html
import re
import sys
from pathlib import Path
from typing import Any

STEP = re.compile(r"step (\d+)/(\d+): ")


class Display:
    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def show_report(self, folder: Path) -> None:
        """A terminal has no way to."""


class Silence(Display):
    def say(self, line: str) -> None:
        pass


class Notebook(Display):
    """One output holds the bar, and in the end the report."""

    def __init__(self) -> None:
        self.output: Any = None

    def say(self, line: str) -> None:
        if step := STEP.match(line):
            self.show(f'<progress value="{step[1]}" max="{step[2]}"></progress> {html.escape(line)}', line)
        else:
            super().say(line)

    def show_report(self, folder: Path) -> None:
        report = folder / "report.html"
        if report.is_file():
            page = html.escape(report.read_text(encoding="utf-8"))
            style = "width: 100%; height: 40em; border: 0"
            frame = f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
            self.show(frame, f"Report: {report}")

    def show(self, markup: str, text: str) -> None:
        content = {"text/html": markup, "text/plain": text}
        if self.output is None:
            self.output = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self.output.update(content, raw=True)


def make_display() -> Display:
    ipython = sys.modules.get("IPython")
    has_kernel = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return Notebook() if has_kernel and "IPython.display" in sys.modules else Display()
