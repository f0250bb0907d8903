"""The experiments of docs/results.md: their statistics, their keys, and the tables on that page."""

import re
import shutil
import subprocess
from statistics import fmean

import pytest
from driver import BINARY, ROOT
from measure import read_lines
from study import binary, chain, game, store, tasks
from study.binary import Code
from study.claims import Difference
from study.laboratory import TUNING_SEEDS, Laboratory
from study.measures import train_and_measure
from study.papers import long_run
from study.plan import EXPERIMENTS, every_preset
from study.store import Store
from study.tables import print_experiment, print_long_run
from study.training import Data, Given, PythonClass, Replies, Trainer, Training

PAGE = (ROOT / "docs/results.md").read_text()
(CODE_KEY,) = re.findall(r"bench/results/(\w+)\.jsonl", PAGE)


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    """Uses the binary under test, and stores into a folder of its own."""
    monkeypatch.setattr(binary, "CACHE", tmp_path)
    monkeypatch.setattr(store, "RESULTS", tmp_path)
    code = Code("HEAD", "tested")
    code.binary.parent.mkdir()
    code.binary.symlink_to(BINARY)
    return Trainer(code)


def test_the_interval_is_that_of_students_paper():
    # The hours of sleep that two drugs gave ten patients (Biometrika, 1908), and the interval of R's t.test.
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    gain = Difference.paired(second, first)
    loss = Difference.paired(first, second)
    assert [gain.mean, gain.low, gain.high] == pytest.approx([1.58, 0.7001142, 2.4598858])
    assert gain.verdict(margin=0) == "seen"
    assert [loss.verdict(margin) for margin in [0, 1, 3]] == ["contradicted", "not resolved", "seen"]


def tuned(accuracy, has_deciding_seeds=True):
    """The rate that the search chooses, if a run ends at `accuracy(rate, seed)`."""

    class Imagined(Laboratory):
        def accuracy_at(self, method, rates, seeds):
            return {rate: fmean(accuracy(rate, seed) for seed in seeds) for rate in rates}

    return Imagined(store=None, jobs=1).tuned_rate(Training("countdown"), has_deciding_seeds)


@pytest.mark.parametrize("best", [2.5e-5, 1e-4, 2e-4, 8e-4])
def test_the_search_ends_at_a_rate_with_two_worse_neighbours(best):
    tried = set()

    def accuracy(rate, seed):
        tried.add(rate)
        return -max(rate / best, best / rate)

    assert tuned(accuracy) == best
    assert {best / 2, best * 2} <= tried


def luck(on_two_seeds, on_the_others):
    """Accuracy by rate, which the first two tuning seeds see differently from the four that decide."""
    return lambda rate, seed: (on_two_seeds if seed in TUNING_SEEDS else on_the_others).get(rate, 0)


def test_only_a_close_call_goes_to_more_seeds_or_to_the_usual_rate():
    close = luck({1e-4: 30, 2e-4: 31}, {1e-4: 30, 2e-4: 40})
    assert tuned(close) == 2e-4
    assert tuned(close, has_deciding_seeds=False) == 1e-4
    assert tuned(luck({1e-4: 30, 2e-4: 31}, {1e-4: 40, 2e-4: 30})) == 1e-4
    assert tuned(luck({1e-4: 30, 2e-4: 33}, {1e-4: 40, 2e-4: 30})) == 2e-4


def test_the_search_goes_on_when_a_close_call_goes_to_the_lowest_rate_so_far():
    lower = {2.5e-5: 14, 1.25e-5: 25, 6.25e-6: 30}
    assert tuned(luck({5e-5: 15, **lower}, lower)) == 6.25e-6


def test_a_key_follows_the_settings_the_seed_the_code_and_the_data(tmp_path):
    def key(code="a", seed=0, base_steps=1, text="1", name="data.jsonl"):
        (tmp_path / name).write_text(text)
        start = Training("countdown_base", {"steps": base_steps})
        training = Training("countdown", {"model": start, "data.train": Given(tmp_path / name)})
        return Trainer(Code("HEAD", code)).key(training, seed)

    assert key(name="moved.jsonl") == key()
    assert len({key(), key(code="b"), key(seed=1), key(base_steps=2), key(text="2")}) == 5


def test_a_key_follows_the_python_that_makes_the_data_plays_the_game_or_measures(tmp_path, monkeypatch):
    source = tmp_path / "source.py"
    monkeypatch.setattr("inspect.getfile", lambda _: source)
    monkeypatch.setattr(store, "RESULTS", tmp_path)
    trainer = Trainer(Code("HEAD", "a"))
    results = Store(trainer)
    keys = set()
    for text in ["before", "after"]:
        source.write_text(text)
        keys |= {trainer.key(value, seed=0) for value in [Data(game.games), PythonClass(game.Puzzles)]}
        results.recall_or_measure(lambda *_: Difference(0, 0, 0), Training("countdown"), seed=0)
    assert len(keys) == 4
    assert len(results.results) == 2


def test_the_game_pays_for_its_last_puzzle_and_restarts_one_that_misses():
    play = game.Puzzles()
    assert play.reset({"puzzles": ["make 5 from 6 3 3 :", "make 4 from 2 2 :"]}) == "make 5 from 6 3 3 :"
    for forbidden in ["6 + 6", "3 - 6", "3 / 6", "6 + 4", "6 + 3 = 9", ""]:
        assert play.step(forbidden) == ("make 5 from 6 3 3 :", 0, False, {"invalid": True})
    assert [play.step(move)[:3] for move in ["3 * 3", "9 - 6", "3 / 3", "6 - 1", "2 * 2"]] == [
        ("make 5 from 9 6 :", 0, False),
        ("make 5 from 6 3 3 :", 0, False),
        ("make 5 from 1 6 :", 0, False),
        ("make 4 from 2 2 :", 0, False),
        ("", 1, True),
    ]


def shrunk(value):
    """The same runs and files, with a few tasks and steps."""
    match value:
        case Training(recipe, settings):
            few = {"steps": 2, "data.limit": 8, "rollout.prompts": 2, "eval.every": None, "eval.limit": 2}
            return Training(recipe, {**shrunk(settings), **few, "rollout.max_tokens": 100})
        case Replies(recipe, settings):
            return Replies(recipe, {**shrunk(settings), "data.limit": 8})
        case Data(rows, arguments):
            return Data(rows, shrunk(arguments))
        case dict():
            return {name: shrunk(item) for name, item in value.items()}
    return value


@pytest.mark.parametrize(
    ("training", "turns"),
    [
        (tasks.GAME | {"workflow.max_turns": 2}, 2),
        (tasks.ROLES_LEARNT | {"workflow.roles": chain.ROLES}, 3),
    ],
    ids=["game", "chain"],
)
def test_a_run_is_made_with_all_that_it_starts_from_and_only_once(trainer, training, turns):
    training = shrunk(training) | {"rollout.max_tokens": 4}
    result = Store(trainer).recall_or_measure(train_and_measure, training, seed=0)
    assert result["turns"] == turns
    assert result["samples"] == 2 * 2 * training.settings["rollout.group_size"]
    assert len(result["curve"]) == 2

    trainer.code.binary.unlink()
    trainer.code.binary.write_text("not a program")
    assert Store(trainer).recall_or_measure(train_and_measure, training, seed=0) == result


@pytest.fixture
def stored(monkeypatch):
    """The results that the page names. Nothing can be trained."""
    monkeypatch.setattr(Trainer, "run", lambda *_: pytest.fail("a result that the page needs is not stored"))
    return Store(Trainer(Code("HEAD", CODE_KEY)))


def test_the_commit_on_the_page_is_that_of_the_stored_runs():
    (commit,) = set(re.findall(r"commit `?([0-9a-f]{7,})", PAGE))
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT).returncode:
        pytest.skip(f"needs a clone that has the commit {commit}")
    assert Code.at(commit).key == CODE_KEY


def assert_on_the_page(printed):
    tables = re.findall(r"(?:^\|.*\n)+", printed, re.MULTILINE)
    assert tables
    for table in tables:
        assert table in PAGE


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_page_has_the_tables_that_the_stored_runs_give(name, stored, capsys):
    experiment = EXPERIMENTS[name]
    print_experiment(experiment, Laboratory(stored, jobs=1).run(experiment))
    assert_on_the_page(capsys.readouterr().out)


def test_the_page_has_the_table_of_the_stored_presets(stored, capsys):
    section = PAGE.partition("Experiment `presets`")[2].partition("\n## ")[0]
    names = re.findall(r"^\| ([a-z]\w*) \|", section, re.MULTILINE)
    # The binary under test may have presets that the page's commit lacked, so the stored runs say which.
    assert set(names) == {line["training"].get("algorithm") for line in read_lines(stored.path)} - {None}
    experiment = every_preset(names)
    print_experiment(experiment, Laboratory(stored, jobs=1).run(experiment))
    assert_on_the_page(capsys.readouterr().out)


def test_the_page_has_the_table_of_the_stored_run_on_gsm8k(stored, shared_data, capsys):
    print_long_run(long_run(stored, "gsm8k", shared_data / "gsm8k"))
    assert_on_the_page(capsys.readouterr().out)


def test_the_page_has_the_table_of_the_stored_run_on_alfworld(stored, shared_data, tmp_path, capsys):
    shutil.unpack_archive(shared_data / "alfworld/more-games.tar.xz", tmp_path)
    print_long_run(long_run(stored, "alfworld", tmp_path / "json_2.1.1"))
    assert_on_the_page(capsys.readouterr().out)
