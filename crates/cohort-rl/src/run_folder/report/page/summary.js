// The top of the page: its title, how a single run stands and did, and the warnings.

function showHeading() {
  const [first] = page.runs;
  const isSingle = page.runs.length === 1;
  const title = isSingle ? first.ownName : `${page.runs.length} runs compared`;
  const shared = ["model", "algorithm.preset"].filter(
    (key) => isKnown(first.settings[key]) && !page.differing.includes(key),
  );
  const time = isSingle && first.seconds > 0 && `${duration(first.seconds)} of training`;
  const facts = [
    ...shared.map((key) => settingText(first, key)),
    time,
    `written ${moment(page.data.written)}`,
  ];
  document.title = `${title} · Cohort`;
  fill(find("h1"), title);
  fill(find("#subtitle"), facts.filter(Boolean).join(" · "));
}

function runSummary(run) {
  const { reason } = stateOf(run);
  const { step, steps } = run.status;
  const bar = step < steps && Object.assign(element("progress", ""), { max: steps, value: step });
  const tiles = [
    ...testResults(run).map((figure) => testTile(run, figure)),
    ...trainingResults(run).map((figure) => trainingTile(run, figure)),
  ];
  return [
    element("div", "status", stateView(run), bar, reason && element("p", "reason", reason)),
    element("div", "tiles", tiles),
    !tiles.length && note("There are no results yet."),
    tiles.length > 0 &&
      !run.tests.steps.length &&
      note("This run has not been tested, so these figures are only of the data that it trains on."),
  ];
}

function tile(title, headline, ...details) {
  return element("div", "card tile", element("h3", "", title), element("div", "big", headline), details);
}

function testTile(run, figure) {
  const milestones = testMilestones([run], figure.test);
  const detail = (point) => {
    const when = `Step ${whole(point.step)}${point.step === run.end_of_warm_start ? ", after the warm start" : ""}`;
    return element("div", "faint", [when, certainty(point, figure)].filter(Boolean).join(": "));
  };
  return tile(
    `Test ${figure.noun}`,
    arrowed(milestones, figure),
    untestedNotice([run], milestones),
    milestones.map(detail),
  );
}

function trainingTile(run, figure) {
  const ends = trainingEnds(run, figure.training);
  const spans = ends.map(({ from, to }) => `${from < to ? "mean of " : ""}${stepSpan(from, to)}`);
  return tile(
    `Training ${figure.noun}`,
    arrowed(ends, figure),
    spans.map((span) => element("div", "faint", capitalised(span))),
  );
}

function showWarnings() {
  const warnings = page.runs.flatMap((run) => run.warnings.map((line) => ({ ...line, run })));
  const byText = new Map(warnings.map(({ warning }) => [warning, []]));
  warnings.forEach(({ warning, run, step }) =>
    byText.get(warning).push(`${page.runs.length > 1 ? `${run.name}, ` : ""}step ${step}`),
  );
  const warningView = ([warning, places]) =>
    element(
      "div",
      "card",
      element("div", "faint", capitalised(places.join(" · "))),
      element("p", "warning", warning),
    );
  fill(find("#warnings .content"), growingList("warnings", [...byText], warningView));
  find("#warnings").hidden = !warnings.length;
}
