// The test tasks that got better and those that got worse, and the figures of every test.

function showChanges() {
  const section = find("#changes");
  const run = chosenRun(section);
  const when = (step) =>
    step === run.end_of_warm_start ? "the end of the warm start" : `step ${whole(step)}`;
  const options = run.comparisons.map(({ from, to }, value) => ({
    value,
    label: `From ${when(from)} to ${when(to)}`,
  }));
  const comparison = run.comparisons[offer(section.querySelector(".pair"), options)?.value];
  section.classList.toggle("empty", !comparison);
  fill(
    section.querySelector(".content"),
    comparison
      ? changesView(comparison, searchPattern(section.querySelector(".search")))
      : note(lackOfChanges(run)),
    run.tests.steps.length > 0 &&
      disclosure("The figures of every test", () => element("div", "card", testsTable(run))),
  );
}

function lackOfChanges({ tests, is_behind: isBehind }) {
  if (!tests.steps.length)
    return "This run has not been tested. Give it data.test or data.holdout to see which tasks get better.";
  if (tests.steps.length === 1)
    return `This run has been tested only at step ${whole(tests.steps[0])}, so there is nothing to compare.`;
  return isBehind
    ? "The replies are still being read from the log."
    : "The tests of this run logged no replies to compare.";
}

function changesView(comparison, pattern) {
  const {
    from,
    to,
    by_verdict: byVerdict,
    better,
    worse,
    unchanged,
    stayed_right: stayedRight,
    not_compared: notCompared,
  } = comparison;
  const column = (name, title, { count, shown }) => {
    const textsOf = ({ prompt, answer, before, after }) => [
      prompt,
      answer,
      before.reply.text,
      after.reply.text,
    ];
    const found = pattern
      ? shown.filter((change) => textsOf(change).some((text) => pattern.test(text ?? "")))
      : shown;
    const sentences = [
      shown.length < count && `The page holds the first ${whole(shown.length)}; evaluations.jsonl has all.`,
      pattern && `${whole(found.length)} found.`,
    ];
    return element(
      "div",
      name,
      element("h3", "", `${title}: ${counted(count, "task")}`),
      sentences.some(Boolean) && note(sentences.filter(Boolean).join(" ")),
      growingList(name, found, (change) => changeView(change, comparison, pattern)),
    );
  };
  const hasSeveral = [...better.shown, ...worse.shown].some((change) => change.after.samples > 1);
  const sentences = [
    `From step ${whole(from)} to step ${whole(to)},`,
    byVerdict
      ? `${counted(stayedRight, "task")} stayed right and ${whole(unchanged - stayedRight)} stayed wrong.`
      : `${counted(unchanged, "task")} kept the same reward.`,
    notCompared > 0 &&
      `${counted(notCompared, "task")} cannot be compared, for want of a result in one of the tests.`,
    hasSeveral &&
      (byVerdict
        ? "A task counts as right if most of its samples are."
        : "A task's reward is the mean of its samples."),
  ];
  return [
    note(sentences.filter(Boolean).join(" ")),
    element(
      "div",
      "columns",
      column("better", byVerdict ? "Wrong → right" : "Reward rose", better),
      column("worse", byVerdict ? "Right → wrong" : "Reward fell", worse),
    ),
  ];
}

function changeView(
  { task, set, prompt, answer, before, after },
  { from, to, by_verdict: byVerdict },
  pattern,
) {
  const showingView = (step, { samples, right, mean, reply }) =>
    element(
      "div",
      "turn",
      element(
        "div",
        "facts",
        element("span", "faint", `Step ${whole(step)}`),
        byVerdict && element("b", reply.correct ? "good" : "bad", reply.correct ? "right" : "wrong"),
        byVerdict && samples > 1 && element("span", "", `${right} of ${samples} samples right`),
        isKnown(mean) && element("span", "", `${samples > 1 ? "mean " : ""}reward ${number(mean)}`),
        isKnown(reply.extracted) && element("span", "part", "read as ", element("b", "", reply.extracted)),
        reply.turns > 1 && element("span", "faint", `the last of ${reply.turns} turns`),
      ),
      replyView(reply.text ?? "", pattern),
    );
  return element(
    "div",
    "card sample",
    element("div", "facts", element("b", "place", `Task ${task}`), set && element("span", "faint", set)),
    prompt && promptView(prompt, pattern),
    goldView(answer, pattern),
    showingView(from, before),
    showingView(to, after),
  );
}

function testsTable(run) {
  const figures = testResults(run);
  const points = figures.map(
    (figure) => new Map(testPoints([run], figure.test).map((point) => [point.step, point])),
  );
  const cell = (point, figure) =>
    point
      ? [element("b", "", figure.print(point.value)), " ", element("span", "faint", certainty(point, figure))]
      : "–";
  const rows = run.tests.steps.map((step) =>
    tableRow([whole(step), ...figures.map((figure, index) => cell(points[index].get(step), figure))]),
  );
  return table("tests", ["Step", ...figures.map((figure) => figure.title)], rows);
}
