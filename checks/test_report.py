"""The report in a real browser, held against the logs that it was made from."""

# The page writes ranges with en dashes.
# ruff: noqa: RUF001

import fcntl
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import mean

import pytest
from driver import BINARY, ROOT, TINY_MODELS, Run, cohort, train
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select

HOSTILE = '</script><img src="x.png" onerror="document.title=1"><!--<script>'
TINY = [
    *[f"model={TINY_MODELS / 'qwen2'}", "data.train=builtin:arithmetic", "data.test=builtin:arithmetic"],
    *["reward=[number, length]", "rollout.prompts=2", "rollout.max_tokens=6", "eval.limit=4", "steps=3"],
]
# A tiny model is never right, so these judge by a hash of the reply.
SCORING = """
import pathlib, time, zlib

def dice(completions, **_):
    return [zlib.crc32(repr(completion).encode()) % 1000 / 1000 for completion in completions]

def coin(completions, **_):
    return [float(throw >= 0.5) for throw in dice(completions)]

def gated(completions, trainer_state, **_):
    gate = pathlib.Path(__file__).with_name("gate")
    while gate.exists() and trainer_state.global_step >= int(gate.read_text() or 0):
        time.sleep(0.05)
    return dice(completions)

def broken(completions, trainer_state, **_):
    if trainer_state.global_step >= 2:
        raise ValueError("the grader is down")
    return dice(completions)

class Game:
    def reset(self, task):
        self.turn = 0
        return "Begin."

    def step(self, reply):
        self.turn += 1
        is_over = self.turn == 3
        return f"Room {self.turn}.", self.turn / 8, is_over, {"success": True} if is_over else {}
"""
CHART = "const chart = [...charts.values()].find((chart) => chart.figure.title === arguments[0]);"
PAINTED_HEIGHTS = (
    CHART
    + """const { plot } = chart;
    const { top, height } = plot.bbox;
    const column = new OffscreenCanvas(1, top + height).getContext("2d");
    column.drawImage(plot.ctx.canvas, -Math.floor(plot.valToPos(arguments[1], "x", true)), 0);
    const { data } = column.getImageData(0, 0, 1, top + height);
    const isColoured = (y) => data[4 * y + 3] > 20 && Math.abs(data[4 * y] - data[4 * y + 2]) > 100;
    return [...Array(data.length / 4).keys()].filter(isColoured).map((y) => plot.posToVal(y, "y", true));"""
)
PATIENCE_SECONDS = 120


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, path, width=1280):
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.browser.get("about:blank")
        self.browser.get_log("performance")
        self.browser.get(path.as_uri())
        events = [json.loads(entry["message"])["message"] for entry in self.browser.get_log("performance")]
        urls = [e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"]
        assert {url.split("?")[0] for url in urls if not url.startswith("data:")} == {path.as_uri()}

    def report(self, *folders, width=1280):
        path = folders[0].parent / "page.html"
        cohort("report", *map(str, folders), "-o", str(path))
        self.open(path, width)

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        # As JSON, since the driver would change control characters.
        script = (
            "return JSON.stringify([...document.querySelectorAll(arguments[0])].map((n) => n.textContent))"
        )
        return json.loads(self.run(script, selector))

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def tiles(self):
        return dict(zip(self.texts(".tile h3"), self.texts(".tile .big"), strict=True))

    def show_all(self, selector):
        self.run(
            "const more = document.querySelector(arguments[0]); while (!more.hidden) more.click()", selector
        )

    def choose_steps(self, first, last):
        for selector, step in ((".to", last), (".from", first)):
            self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, str(step), Keys.ENTER)

    def draw(self, title):
        self.run(CHART + "chart.card.scrollIntoView({ block: 'center' })", title)
        wait_until(lambda: self.run(CHART + "return !chart.isOutdated && chart.plot.status === 1", title))

    def hover(self, title, step):
        """The lines of the tooltip."""
        self.draw(title)
        place = "const { over } = chart.plot; const x = chart.plot.valToPos(arguments[1], 'x');"
        offset = "return [over, Math.min(Math.max(x, 1), over.clientWidth - 2) - over.clientWidth / 2]"
        over, x = self.run(CHART + place + offset, title, step)
        ActionChains(self.browser, duration=0).move_to_element_with_offset(over, round(x), 0).perform()
        return wait_until(lambda: self.texts(".tooltip:not([hidden]) > *"))

    def painted_heights(self, title, step):
        """The values at which the chart has a coloured pixel above `step`."""
        self.draw(title)
        return self.run(PAINTED_HEIGHTS, title, step)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("needs Debian's chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    for flag in ["--headless", "--no-sandbox", "--window-size=1280,1100"]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.get("about:blank")
    assert browser.get_log("browser") == []


@pytest.fixture
def scoring(tmp_path):
    return write_scoring(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Twenty steps, tested at both ends. Its metric is no built-in, so only its tests have an accuracy."""
    scratch = tmp_path_factory.mktemp("finished")
    scoring = write_scoring(scratch)
    rewards = f"reward=[{scoring}:dice, {{use: length, weight: 0.5}}]"
    judged = [rewards, f"eval.metric={scoring}:coin", "eval.limit=24", "optimizer.lr=0.002"]
    return train(scratch, *TINY, *judged, "rollout.group_size=4", "steps=20")


def write_scoring(folder):
    (folder / "scoring.py").write_text(SCORING)
    return folder / "scoring.py"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def numbers(text):
    found = re.findall(r"(-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)(%?)", text)
    return [float(digits.replace(",", "")) / (100 if percent else 1) for digits, percent in found]


def rounded(*values):
    """The page gives three significant digits, and shares to a tenth of a percent."""
    return pytest.approx(list(values), rel=0.0051, abs=0.00051)


def evaluations(run):
    return [line for line in run.lines("metrics.jsonl") if "eval_count" in line]


def rewritten(run, folder, settings=None, **logs):
    """A run with the settings of `run`, but for some at the top level, and with these logs."""
    folder.mkdir(parents=True)
    config = (run.folder / "config.yaml").read_text()
    for key, value in (settings or {}).items():
        config = re.sub(rf"(?m)^{key}: .*$", f"{key}: {json.dumps(value)}", config)
    (folder / "config.yaml").write_text(config)
    for name, lines in logs.items():
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        (folder / f"{name}.jsonl").write_text(text)
    return Run(folder)


@contextmanager
def held_after(steps, scoring, *arguments):
    """A run that waits in its reward for as long as the file `gate` says so."""
    gate = scoring.with_name("gate")
    gate.write_text(str(steps))
    held = [f"reward={scoring}:gated", "reward_timeout=600", f"python={sys.executable}", "steps=20"]
    run = Run(scoring.with_name("run"))
    command = [BINARY, "train", *TINY, *held, *arguments, f"output={run.folder}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: (run.folder / "report.html").exists())
            wait_until(lambda: f'"step":{steps},' in (run.folder / "metrics.jsonl").read_text())
            yield run, process
        finally:
            process.kill()
            gate.unlink()


def test_hovering_gives_only_what_was_logged_at_that_step(page, finished, tmp_path):
    steps = finished.steps()
    last_test = evaluations(finished)[-1]
    page.open(finished.folder / "report.html")
    assert page.hover("Accuracy", 11) == ["Step 11", "No value"]
    heading, training = page.hover("Reward", 11)
    assert heading == "Step 11" and training.startswith("training: ")
    assert numbers(training) == rounded(steps[10]["reward"])
    _, tested = page.hover("Accuracy", 20)
    assert tested.startswith("test at step 20: ")
    assert numbers(tested) == rounded(
        20, last_test["eval_accuracy"], 0.95, *last_test["eval_accuracy_interval"], 24
    )

    long = rewritten(finished, tmp_path / "long", metrics=steps)
    short = rewritten(finished, tmp_path / "short", {"steps": 8}, metrics=steps[:8])
    page.report(long.folder, short.folder)
    assert [line.split(",")[0] for line in page.hover("Reward", 8)[1:]] == ["long", "short"]
    _, alone = page.hover("Reward", 15)
    assert alone.startswith("long, ") and numbers(alone) == rounded(steps[14]["reward"])


def test_tests_are_points_with_intervals_and_nothing_joins_them(page, finished):
    page.open(finished.folder / "report.html")
    for test in evaluations(finished):
        heights = page.painted_heights("Accuracy", test["step"])
        assert [min(heights), max(heights)] == pytest.approx(test["eval_accuracy_interval"], abs=0.01)
    assert [page.painted_heights("Accuracy", step) for step in (1, 5, 11, 19)] == [[], [], [], []]

    before, after = evaluations(finished)
    assert page.text(".standing") == "Finished step 20 of 20"
    assert numbers(page.tiles()["Test accuracy"]) == rounded(before["eval_accuracy"], after["eval_accuracy"])
    for detail, test in zip(page.texts(".tile:first-child .faint"), (before, after), strict=True):
        assert numbers(detail) == rounded(test["step"], 0.95, *test["eval_accuracy_interval"], 24)
    assert page.texts(".untested") == []


def test_an_open_page_follows_its_run_and_keeps_the_readers_place(page, scoring):
    with held_after(3, scoring) as (run, process):
        page.open(run.folder / "report.html")
        wait_until(
            lambda: page.text(".standing") == "Running step 3 of 20" and page.texts("#answers .sample")
        )
        assert numbers(page.tiles()["Test reward"]) == rounded(evaluations(run)[0]["eval_reward"])
        assert set(page.texts(".untested")) == {"Not tested since step 0"}

        page.find("#answers .search").send_keys("what")
        page.run("document.querySelector('#answers .sample').scrollIntoView({ block: 'center' })")
        place = "return document.querySelector('#answers .sample').getBoundingClientRect().top"
        top = page.run(place)
        read = page.texts("#answers .sample")
        scoring.with_name("gate").write_text("9")
        wait_until(lambda: page.text(".standing") == "Running step 9 of 20")
        # The reason makes the top of the page longer.
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        wait_until(lambda: page.text(".standing") == "Stopped step 9 of 20")

    assert "Ctrl-C" in page.text(".reason")
    assert set(page.texts(".untested")) == {"Not tested since step 0"}
    assert page.run(place) == pytest.approx(top, abs=1)
    assert page.texts("#answers .sample") == read
    assert page.run("return document.activeElement.value") == "what"
    page.run("document.querySelector('#answers .newer').click()")
    assert f"Steps 1–9: {len(run.lines('rollouts.jsonl'))} scored" in page.text("#answers .note")
    assert numbers(page.hover("Reward", 8)[1]) == rounded(run.steps()[7]["reward"])


def test_a_killed_run_does_not_pass_for_running_and_finishes_when_resumed(page, scoring):
    with held_after(3, scoring, "save.every=2", "steps=5") as (run, process):
        page.report(run.folder)
        assert page.text(".standing") == "Running step 3 of 5"
        process.kill()
        process.wait()
    page.report(run.folder)
    assert page.text(".standing") == "Killed step 3 of 5"

    page.open(run.folder / "report.html")
    page.run("const now = Date.now; Date.now = () => now() + 200e3")
    wait_until(lambda: page.text(".state") == "No news")

    cohort("train", "--resume", str(run.folder))
    page.open(run.folder / "report.html")
    assert page.text(".standing") == "Finished step 5 of 5"
    assert f"Steps 1–5: {len(run.lines('rollouts.jsonl'))} scored" in page.text("#answers .note")


def test_a_failed_run_says_why(page, scoring):
    run = Run(scoring.with_name("run"))
    settings = [f"reward={scoring}:broken", "reward_retries=0", "steps=20", f"python={sys.executable}"]
    done = subprocess.run(
        [BINARY, "train", *TINY, *settings, f"output={run.folder}"], capture_output=True, text=True
    )
    assert done.returncode != 0
    page.open(run.folder / "report.html")
    assert page.text(".standing") == f"Failed step {run.steps()[-1]['step']} of 20"
    assert page.text(".reason").removeprefix("Why: ") in done.stderr
    assert "the grader is down" in page.text(".reason")
    assert set(page.texts(".untested")) == {"Not tested since step 0"}


def test_a_resumed_run_is_running_while_it_loads_and_failed_if_it_cannot_restore(page, tmp_path):
    folder = train(tmp_path, *TINY, "save.every=3").folder
    # As a run holds its folder, from before it loads its model.
    claim = os.open(folder, os.O_RDONLY)
    fcntl.flock(claim, fcntl.LOCK_EX)
    page.report(folder)
    os.close(claim)
    assert page.text(".standing") == "Running step 3"

    checkpoint = folder / "checkpoints/step-3"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["files"]["adam_mean.safetensors"]
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    (checkpoint / "adam_mean.safetensors").unlink()
    done = subprocess.run([BINARY, "train", "--resume", folder, "steps=4"], capture_output=True, text=True)
    assert done.returncode != 0
    page.report(folder)
    assert page.text(".state") == "Failed"
    assert "adam_mean" in page.text(".reason") and page.text(".reason").removeprefix("Why: ") in done.stderr


def test_a_test_that_gave_no_figure_is_not_passed_over(page, finished, tmp_path):
    first, last = evaluations(finished)
    unscored = last | {"eval_reward": None}
    steps = finished.steps()
    page.report(rewritten(finished, tmp_path / "last", metrics=[first, *steps, unscored]).folder)
    assert page.texts(".untested") == ["The test at step 20 gave no figure"]
    metrics = [first, *steps[:10], unscored | {"step": 10}, *steps[10:]]
    page.report(rewritten(finished, tmp_path / "midway", metrics=metrics).folder)
    assert "The test at step 10 gave no figure. Not tested since step 10" in page.texts(".untested")


def test_a_status_file_of_the_users_own_is_not_overwritten(tmp_path):
    (tmp_path / "status.json").write_text("mine")
    done = subprocess.run([BINARY, "train", *TINY, f"output={tmp_path}"], capture_output=True, text=True)
    assert done.returncode == 2 and "has its own status.json" in done.stderr
    assert (tmp_path / "status.json").read_text() == "mine"


def test_runs_of_earlier_releases_claim_only_what_their_folders_show(page, finished, tmp_path):
    tests = ROOT / "crates/cohort-rl/tests"
    page.report(shutil.copytree(tests / "runs/format-1", tmp_path / "first"))
    assert page.text(".standing") == "Ended early step 2 of 6"
    assert set(page.texts(".untested")) == {"Not tested since step 0"}
    assert "save.rollouts=0" in page.text("#answers .note")

    older = Run(shutil.copytree(tests / "cli/data/first-reading/run", tmp_path / "older"))
    page.report(older.folder)
    assert sorted(page.texts(".highest .reply")) == sorted(line["text"] for line in older.rollouts(1))
    assert "no gold answers" in page.text("#answers .note")

    page.report(
        shutil.copytree(finished.folder, tmp_path / "whole", ignore=shutil.ignore_patterns("status.json"))
    )
    assert page.text(".standing") == "Finished step 20 of 20"


def test_without_test_data_the_result_is_the_averaged_training_reward(page, tmp_path, scoring):
    run = train(tmp_path, *TINY, "data.test=null", f"reward={scoring}:dice", "steps=12")
    rewards = [line["reward"] for line in run.steps()]
    page.open(run.folder / "report.html")
    ((title, ends),) = page.tiles().items()
    assert title == "Training reward"
    assert numbers(ends) == rounded(mean(rewards[:5]), mean(rewards[-5:]))
    assert page.texts(".tile .faint") == ["Mean of steps 1–5", "Mean of steps 8–12"]


def test_a_warm_start_and_a_teacher_have_results_of_their_own(page, tmp_path):
    staged = train(tmp_path / "staged", *TINY, "warm_start.steps=4", "warm_start.lr=0.01", "eval.every=1")
    tests = {line["step"]: line for line in evaluations(staged)}
    page.open(staged.folder / "report.html")
    assert page.text(".standing") == "Finished step 7 of 7"
    assert numbers(page.tiles()["Test reward"]) == rounded(
        *(tests[step]["eval_reward"] for step in (0, 4, 7))
    )
    losses = [line["loss"] for line in staged.steps()]
    assert numbers(page.tiles()["Training loss"]) == rounded(mean(losses[:2]), mean(losses[2:4]))
    assert len(page.texts("#changes .pair option")) == 3
    assert page.text("#answers .note").startswith("Steps 5–7: ")

    supervised = train(tmp_path / "supervised", *TINY, "algorithm=sft")
    page.open(supervised.folder / "report.html")
    assert numbers(page.tiles()["Test loss"]) == rounded(
        *(test["eval_loss"] for test in evaluations(supervised))
    )
    assert "sample no answers" in page.text("#answers .note")

    teacher = ["algorithm=distill", f"teacher={staged.model}", "reward=[]", "rollout.group_size=1"]
    distilled = train(tmp_path / "distilled", *TINY, *teacher)
    page.open(distilled.folder / "report.html")
    divergences = [test["eval_teacher_kl"] for test in evaluations(distilled)]
    assert numbers(page.tiles()["Test KL to the teacher"]) == rounded(*divergences)
    assert page.texts("#groups .reply") == [distilled.rollouts(1)[0]["text"]]


def test_an_episode_has_each_turns_reward_and_its_total_once(page, tmp_path, scoring):
    game = [
        f"workflow.env={scoring}:Game",
        "workflow.max_turns=3",
        "rollout.max_prompt_tokens=200",
        "reward=[]",
    ]
    run = train(tmp_path, *TINY, *game, "data.test=null", "rollout.group_size=2", "steps=1")
    turns = run.rollouts(1)[:3]
    assert [turn["step_reward"] for turn in turns] == [0.125, 0.25, 0.375]
    page.open(run.folder / "report.html")
    episode = "#groups .sample:first-child"
    assert page.texts(f"{episode} .reply") == [turn["text"] for turn in turns]
    assert page.texts(f"{episode} .prompt") == [turn["context"] for turn in turns[1:]]
    assert page.texts(f"{episode} .own-reward") == [f"turn reward {turn['step_reward']}" for turn in turns]
    assert page.text(f"{episode} .total") == f"Total reward {turns[0]['reward']}"
    assert page.text(episode).count(str(turns[0]["reward"])) == 1
    assert page.text(f"{episode} .outcome") == "succeeded"

    # An agent may reward each role apart.
    roles = [("solver", 1.0), ("critic", 0.5), ("solver", 1.0)]
    lines = [turn | {"role": role, "reward": own} for turn, (role, own) in zip(turns, roles, strict=True)]
    page.report(rewritten(run, tmp_path / "roles", metrics=run.steps(), rollouts=lines).folder)
    assert page.text(f"{episode} .total") == "Total reward 0.75"
    assert page.texts(f"{episode} .own-reward")[1::2] == [f"role's reward {own:g}" for _, own in roles]


def test_a_large_group_has_its_prompt_once_and_all_answers_or_the_extremes(page, finished, tmp_path):
    prompt = "A long prompt. " * 273
    rewards = random.Random(0).sample(range(32), 32)

    def group(step, padding):
        shared = finished.rollouts(1)[0] | {"step": step, "context": prompt}
        return [shared | {"sample": i, "reward": r, "text": f"{r}{padding}"} for i, r in enumerate(rewards)]

    run = rewritten(
        finished, tmp_path / "run", metrics=finished.steps(), rollouts=group(1, "") + group(2, " " * 5000)
    )
    page.report(run.folder)
    assert page.texts("#groups .prompt") == [prompt]
    assert page.texts("#groups .reply") == [str(reward) for reward in reversed(range(32))]
    assert page.texts("#groups .gap") == []

    Select(page.find("#groups .group")).select_by_index(1)
    missing, ends, _ = map(int, numbers(page.text("#groups .gap")))
    assert page.texts("#groups .prompt") == [prompt]
    assert [int(text) for text in page.texts("#groups .reply")] == sorted(
        [*range(ends), *range(32 - ends, 32)]
    )[::-1]
    assert missing == 32 - 2 * ends > 0


def test_the_answers_of_a_stretch_are_ranked_and_searchable(page, finished):
    page.open(finished.folder / "report.html")
    page.choose_steps(6, 9)
    lines = [line for line in finished.lines("rollouts.jsonl") if 6 <= line["step"] <= 9]
    ranked = sorted(lines, key=lambda line: (-line["reward"], -line["advantage"]))
    assert page.texts(".highest .reply") == [line["text"] for line in ranked[:5]]
    assert page.texts(".lowest .reply") == [line["text"] for line in ranked[::-1][:5]]
    best = ranked[0]
    first, second = page.texts(".highest .sample:first-child .part")
    assert first.startswith("dice ") and numbers(first) == rounded(best["rewards"]["dice"])
    assert second.startswith("length ") and numbers(second) == rounded(best["rewards"]["length"], 0.5)
    # The questions are sums, so the gold answer can be worked out.
    for prompt, gold in zip(page.texts(".highest .prompt"), page.texts(".highest .gold code"), strict=True):
        a, sign, b = re.search(r"(\d+) *(\S) *(\d+)", prompt).groups()
        assert int(gold) == {"+": int(a) + int(b), "-": int(a) - int(b)}.get(sign, int(a) * int(b))

    dice = [line["rewards"]["dice"] for line in finished.steps()[5:9]]
    before, after = mean(dice[:2]), mean(dice[2:])
    row = page.texts(".reward-changes tbody tr:first-child td")
    assert row[0] == "dice" and numbers(" ".join(row)) == rounded(before, after, after - before)

    question = re.search(r"\d+ *\S *\d+", ranked[10]["context"])[0]
    page.find("#answers .search").send_keys(question)
    page.show_all(".highest .more")
    assert page.texts(".highest .reply") == [line["text"] for line in ranked if question in line["context"]]
    assert set(page.texts("#answers mark")) == {question}


def test_dragging_across_a_chart_chooses_a_stretch(page, finished):
    page.open(finished.folder / "report.html")
    page.hover("Reward", 4)
    distance = page.run(CHART + "return chart.plot.valToPos(12, 'x') - chart.plot.valToPos(4, 'x')", "Reward")
    ActionChains(page.browser).click_and_hold().move_by_offset(round(distance), 0).release().perform()
    count = sum(4 <= line["step"] <= 12 for line in finished.lines("rollouts.jsonl"))
    wait_until(lambda: page.text("#answers .note") == f"Steps 4–12: {count} scored samples.")
    page.find("#whole-run").click()
    assert page.text("#answers .note").startswith("Steps 1–20: ")


def test_the_test_tasks_that_changed_have_both_replies(page, finished):
    lines = finished.lines("evaluations.jsonl")
    before, after = ([line for line in lines if line["step"] == step] for step in (0, 20))
    page.open(finished.folder / "report.html")
    for column, title, verdicts in (
        ("better", "Wrong → right", [False, True]),
        ("worse", "Right → wrong", [True, False]),
    ):
        pairs = [
            pair for pair in zip(before, after, strict=True) if [line["correct"] for line in pair] == verdicts
        ]
        assert pairs
        page.show_all(f".{column} .more")
        assert page.text(f".{column} h3").startswith(f"{title}: {len(pairs)} task")
        assert page.texts(f".{column} .reply") == [line["text"] for pair in pairs for line in pair]
        assert page.texts(f".{column} .prompt") == [pair[0]["prompt"] for pair in pairs]
        assert page.texts(f".{column} .gold code") == [pair[0]["answer"] for pair in pairs]
    same = [
        old["correct"] for old, new in zip(before, after, strict=True) if old["correct"] == new["correct"]
    ]
    assert numbers(page.text("#changes .note")) == [0, 20, sum(same), len(same) - sum(same)]


def test_every_logged_metric_has_a_chart(page, finished, tmp_path):
    def paths(value, path):
        if isinstance(value, dict):
            return {found for key, inner in value.items() for found in paths(inner, [*path, key])}
        return {"/".join(path)} if isinstance(value, int | float) else set()

    lines = [line | {"logged": {HOSTILE: line["step"]}, "unheard_of": 2} for line in finished.steps()]
    lines += evaluations(finished)
    page.report(rewritten(finished, tmp_path / "run", metrics=lines).folder)
    page.run("document.querySelectorAll('#metrics details').forEach((details) => (details.open = true))")
    wait_until(lambda: not page.texts("#metrics summary:only-child"))
    assert sorted(page.texts(".fields code")) == sorted(
        set().union(*(paths(line, []) for line in lines)) - {"step"}
    )
    for title in page.texts(".chart h3"):
        assert page.painted_heights(title, 19) or page.painted_heights(title, 20), title


def test_seeds_are_one_curve_with_a_band_and_a_table_sets_settings_against_results(page, finished, tmp_path):
    steps = finished.steps()
    before, after = evaluations(finished)
    accuracies = {"fast": [0.5, 0.6, 0.85], "slow": [0.2, 0.3, 0.34]}
    folders = []
    for name, threads in (("slow", 1), ("fast", 2)):
        for seed, accuracy in enumerate(accuracies[name]):
            metrics = [
                before,
                *(line | {"reward": accuracy} for line in steps),
                after | {"eval_accuracy": accuracy},
            ]
            settings = {"seed": seed, "threads": threads, "output": f"{name}{seed}"}
            folders.append(
                rewritten(finished, tmp_path / f"{name}-seed-{seed}", settings, metrics=metrics).folder
            )
    page.report(*folders)
    assert page.texts("#legend button") == ["slow (3 seeds)", "fast (3 seeds)"]
    assert page.texts(".comparison th") == [
        "Run",
        "Test accuracy",
        "Training reward",
        "threads",
        "Training time",
    ]
    assert page.texts(".family .name") == ["fast (3 seeds)", "slow (3 seeds)"]
    assert page.texts(".family .setting") == ["2", "1"]
    assert numbers(" ".join(page.texts(".family:first-child td:nth-child(2) > *"))) == rounded(
        before["eval_accuracy"], 0.65, 3, 0.5, 0.85
    )
    assert [numbers(line) for line in page.hover("Reward", 10)[1:]] == [
        rounded(mean(own), 3, min(own), max(own)) for own in (accuracies["slow"], accuracies["fast"])
    ]
    page.find("#legend button").click()
    heights = page.painted_heights("Reward", 11)
    assert [min(heights), max(heights)] == pytest.approx([0.5, 0.85], abs=0.02)


def test_many_runs_with_long_names_fit_a_phone(page, finished, tmp_path):
    names = [
        f"qwen2.5-0.5b-instruct-on-gsm8k-with-{count}-threads-and-a-long-note/run" for count in range(1, 15)
    ]
    logs = {"metrics": finished.lines("metrics.jsonl"), "rollouts": finished.rollouts(1)}
    runs = [rewritten(finished, tmp_path / name, {"threads": i + 1}, **logs) for i, name in enumerate(names)]
    page.report(*(run.folder for run in runs), width=375)
    assert page.texts("#legend button") == [str(count) for count in range(1, 15)]
    colours = page.run(
        "return [...document.querySelectorAll('#legend .swatch')].map((s) => s.style.background)"
    )
    assert len(set(colours)) == 14
    page.draw("Reward")
    assert page.find("#legend").size["height"] < page.find("#lead .plot").size["height"] / 4
    page.run("document.querySelectorAll('#settings details').forEach((details) => (details.open = true))")
    values = wait_until(lambda: page.texts(".settings td:last-child"))
    assert "20" in values and not {"null", "–"} & {*values, *page.texts(".setting")}
    assert page.run("return document.documentElement.scrollWidth") <= 375


def test_text_stays_text(page, tmp_path):
    run = train(tmp_path, *TINY, "rollout.temperature=0", f"system_prompt={HOSTILE}")
    tested = [
        line | {"text": HOSTILE, "correct": line["step"] > 0} for line in run.lines("evaluations.jsonl")
    ]
    hostile = rewritten(
        run,
        tmp_path / "<img src=x>",
        {"system_prompt": HOSTILE + "!"},
        metrics=run.lines("metrics.jsonl"),
        rollouts=[line | {"text": HOSTILE, "answer": HOSTILE} for line in run.rollouts(1)],
        evaluations=tested,
    )
    page.report(hostile.folder, run.folder)
    assert page.texts("#groups .reply") == page.texts("#changes .reply") == 8 * [HOSTILE]
    assert set(page.texts("#answers .reply, #answers .gold code")) == {HOSTILE}
    assert [place.endswith("and 7 more like it") for place in page.texts(".highest .place")] == [True, True]
    assert page.texts(".setting") == [HOSTILE + "!", HOSTILE]
    assert page.texts("img") == []
    assert any("no learning signal" in warning for warning in page.texts(".warning"))


def test_a_long_run_is_smoothed_and_its_extremes_are_true(page, finished, tmp_path):
    draw = random.Random(0).random
    metrics = [{"step": step, "reward": step / 10_000 + draw()} for step in range(1, 10_001)]
    rollouts = [
        {
            "step": step,
            "task": step,
            "sample": sample,
            "text": f"{step} {sample}{' ' * 300}",
            "reward": draw(),
        }
        for step in range(1, 10_001)
        for sample in range(2)
    ]
    run = rewritten(finished, tmp_path / "run", metrics=metrics, rollouts=rollouts)
    page.report(run.folder)
    assert (tmp_path / "page.html").stat().st_size < (run.folder / "rollouts.jsonl").stat().st_size / 2

    (window,) = numbers(page.text("#lead .note"))
    reach = int(window) // 2
    heading, line = page.hover("Reward", 5000)
    index = int(numbers(heading)[0]) - 1
    around = [line["reward"] for line in metrics[index - reach : index + reach + 1]]
    assert reach > 10 and numbers(line) == rounded(metrics[index]["reward"], mean(around))

    page.choose_steps(3000, 4000)
    first, last, scored, held, depth, _ = map(int, numbers(page.text("#answers .note")))
    lines = sorted(
        (line for line in rollouts if first <= line["step"] <= last), key=lambda line: line["reward"]
    )
    assert 2900 < first <= 3000 and 4000 <= last < 4100 and held < scored == len(lines)
    for column, ranked in ((".lowest", lines), (".highest", lines[::-1])):
        page.show_all(f"{column} .more")
        assert page.texts(f"{column} .reply") == [line["text"] for line in ranked[:depth]]

    # Two such runs are too many points, so each stands for two steps, and says so.
    other = rewritten(finished, tmp_path / "other", {"steps": 10_000}, metrics=metrics)
    page.report(run.folder, other.folder)
    _, line, _ = page.hover("Reward", 5000)
    value, first, last, _ = numbers(line)
    assert last == first + 1
    assert [value] == rounded(mean(line["reward"] for line in metrics[int(first) - 1 : int(last)]))
