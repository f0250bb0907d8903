// How a run stands and how it did, in words and numbers.

const FEWEST_AVERAGED = 5;
const AVERAGED_SHARE = 0.1;

/** `{ kind, label, reason }`. A page that its run has stopped rewriting no longer claims that it is running. */
function stateOf({ status }) {
  const { written, is_kept_up: isKeptUp, longest_silence: longestSilence } = page.data;
  const state = (label, reason, kind = status.state) => ({ kind, label, reason });
  switch (status.state) {
    case "running":
      if (!isKeptUp)
        return state("Running", `That was at ${moment(written)}. Run cohort report again for later steps.`);
      if (Date.now() - written < 1000 * longestSilence) return state("Running", "");
      return state(
        "No news",
        `The run has not rewritten this page since ${moment(written)}. It was killed or suspended, or this file is a copy. cohort report tells whether it is still going.`,
        "silent",
      );
    case "killed":
      return state(
        "Killed",
        "Its process is gone and left no word, as after SIGKILL, a crash, or running out of memory.",
      );
    case "ended":
      return state(
        status.step < status.steps ? "Ended early" : "Ended",
        "Nothing records how it ended. Earlier releases of Cohort kept no such record.",
      );
    default:
      return state(capitalised(status.state), status.reason ? `Why: ${status.reason}` : "");
  }
}

function stateView(run) {
  const { kind, label } = stateOf(run);
  const { step, steps } = run.status;
  const progress = `step ${whole(step)}${isKnown(steps) ? ` of ${whole(steps)}` : ""}`;
  return element(
    "span",
    "standing",
    element("span", `state ${kind}`, label),
    " ",
    element("span", "progress", progress),
  );
}

/** The means of the first and of the last steps in `range`, each `{ from, to, value }`. One step has only itself. */
function trainingEnds(run, name, range = wholeRange()) {
  const points = run.training.steps
    .map((step, index) => ({ step, value: run.training.columns[name]?.[index] }))
    .filter((point) => isKnown(point.value) && isShown(point.step, range));
  const average = (some) => ({
    from: firstStepOfPoint(some[0].step, run),
    to: some.at(-1).step,
    value: mean(some.map((point) => point.value)),
  });
  if (points.length < 2) return points.length ? [average(points)] : [];
  const wanted = Math.max(FEWEST_AVERAGED, Math.ceil(points.length * AVERAGED_SHARE));
  const count = Math.min(wanted, Math.floor(points.length / 2));
  return [average(points.slice(0, count)), average(points.slice(-count))];
}

/** The first test, the one after a warm start, and the latest: as many of them as there are. */
function testMilestones(runs, name) {
  const points = testPoints(runs, name);
  const warmed = points.find((point) => point.step === runs[0].end_of_warm_start);
  return distinct([points[0], warmed, points.at(-1)]).filter(isKnown);
}

const arrowed = (points, figure) => points.map((point) => figure.print(point.value)).join(" → ");

/** What lies behind a test point's value. */
function certainty(point, figure) {
  const span = isKnown(point.low) && `${figure.print(point.low)} to ${figure.print(point.high)}`;
  if (point.seeds > 1) return `mean of ${point.seeds} seeds, from ${span}`;
  const count =
    isKnown(point.count) && counted(point.count, figure.test === "eval_loss" ? "example" : "task");
  return [span && `95% interval ${span}`, count].filter(Boolean).join(", ");
}

/** For a result that is older than its runs' latest step. */
function untestedNotice(runs, milestones) {
  const { step } = milestones.at(-1);
  const lastTest = highest(runs.map((run) => run.tests.steps.at(-1) ?? step));
  const sentences = [
    lastTest > step && `The test at step ${whole(lastTest)} gave no figure`,
    runs.some((run) => run.status.step > lastTest) && `Not tested since step ${whole(lastTest)}`,
  ].filter(Boolean);
  return sentences.length > 0 && element("div", "untested", sentences.join(". "));
}

/** The reward stands for accuracy in training, since it is what the run learns from. */
function trainingResults(run) {
  return RESULTS.filter(
    (figure) => figure.training !== "accuracy" && figure.training in run.training.columns,
  );
}

const testResults = (run) => RESULTS.filter((figure) => run.tests.columns[figure.test]?.some(isKnown));
