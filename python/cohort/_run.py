"""`cohort.train`, and the run that it gives."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, overload

from cohort._caller import Caller, Event
from cohort._display import make_display
from cohort._earlier_run import Place, room_in
from cohort._inputs import Inputs, plain_row
from cohort._settings import prepare, words

PathLike = str | os.PathLike[str]
Line = dict[str, Any]
USUAL_PARENT = "runs"


class Run:
    """A training run. `Run(folder)` opens an earlier one."""

    __module__ = "cohort"

    def __init__(self, folder: PathLike) -> None:
        self._place = Place(folder)
        self._caller = Caller()

    def __repr__(self) -> str:
        return f"cohort.Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        """So that a run can be another's `model` or `teacher`."""
        return str(self.folder)

    @property
    def folder(self) -> Path:
        return self._place.path

    @property
    def model(self) -> Path:
        """The trained model's folder, in Hugging Face layout."""
        return self.folder / "model"

    @property
    def metrics(self) -> list[Line]:
        """The lines of `metrics.jsonl`: one for each step and each evaluation."""
        return read_lines(self.folder / "metrics.jsonl")

    @property
    def rollouts(self) -> list[Line]:
        """The lines of `rollouts.jsonl`: one for each turn that was sampled in training."""
        return read_lines(self.folder / "rollouts.jsonl")

    def evaluate(self, data: Any = None, /, **settings: Any) -> Line:
        """Scores the trained model on `data` or the run's test data, as `cohort eval --json` does."""
        given = settings if data is None else {"data.test": data, **settings}
        return parse_lines(self._command("eval", given, "--json"))[0]

    @overload
    def generate(self, prompts: str | Sequence[Mapping[str, Any]], /, **settings: Any) -> str: ...
    @overload
    def generate(
        self, prompts: list[str] | Sequence[Sequence[Mapping[str, Any]]], /, **settings: Any
    ) -> list[str]: ...
    def generate(self, prompts: Any, /, **settings: Any) -> str | list[str]:
        """The trained model's reply to a text or a conversation. A list of those gives a list."""
        given = prompts if isinstance(prompts, str) else list(prompts)
        is_one = isinstance(given, str) or (bool(given) and isinstance(given[0], Mapping))
        rows = [plain_row({"prompt": prompt}, "the prompts") for prompt in ([given] if is_one else given)]
        stdin = "".join(json.dumps(row) + "\n" for row in rows)
        replies = [line["text"] for line in parse_lines(self._command("generate", settings, stdin=stdin))]
        return replies[0] if is_one else replies

    def _command(self, name: str, settings: Mapping[str, Any], *flags: str, stdin: str = "") -> str:
        # A callable that is given again takes the place of the run's, under the same name.
        caller = self._caller
        earlier = dict(caller.callables)
        caller.callables.clear()
        try:
            prepared = prepare(settings, caller, Inputs(self.folder))
            caller.callables.update({**earlier, **caller.callables})
            return caller.run([name, str(self.folder), *flags, *words(prepared)], make_display(), stdin=stdin)
        finally:
            caller.callables.update(earlier)


def train(recipe: PathLike | None = None, /, *, resume: PathLike | None = None, **settings: Any) -> Run:
    """Trains as `cohort train` does, and gives the run.

    `recipe` is a built-in recipe's name or a YAML file. A section of the settings is a dict, as in
    `rollout={"group_size": 4}`. Data may be in memory, and a reward, a tool, an environment or an agent
    may be a callable. `resume` is a run to go on with.
    """
    caller = Caller()
    display = make_display()
    output = resume or settings.get("output")
    prepared = prepare(settings, caller, Inputs(Path(output or USUAL_PARENT)))
    arguments = ["train"]
    # A file's path may lead into the earlier run.
    recipe = Place(recipe) if recipe is not None and os.path.isfile(recipe) else recipe
    begun: list[Run] = []

    def listen(event: Event) -> Any:
        if event["event"] != "begin":
            return None
        begun.append(Run(event["folder"]))
        return {"asks_for_evaluations": False, "how_to_resume": "call cohort.train again, with resume=FOLDER"}

    with room_in(Path(output), display) if output and not resume else nullcontext():
        arguments += [] if recipe is None else [os.fspath(recipe)]
        arguments += [] if resume is None else [f"--resume={os.fspath(resume)}"]
        summary = caller.run([*arguments, *words(prepared)], display, listen)
    (run,) = begun
    run._caller = caller
    display.say(summary.partition("\nTry it:")[0].rstrip())
    display.show_report(run.folder)
    return run


def parse_lines(text: str) -> list[Line]:
    # Not splitlines(), which also cuts at separators that a JSON string may hold.
    return [json.loads(line) for line in text.split("\n") if line]


def read_lines(path: Path) -> list[Line]:
    is_unwritten = path.parent.is_dir() and not path.exists()
    return [] if is_unwritten else parse_lines(path.read_text(encoding="utf-8"))
