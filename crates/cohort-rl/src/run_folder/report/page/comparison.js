// The table that sets the results of several runs against the settings in which they differ.

function comparisonSummary() {
  const leading = (results) =>
    RESULTS.filter((figure) => page.runs.some((run) => results(run)[0] === figure));
  const columns = [
    ...leading(testResults).map((figure) => ({ figure, title: `Test ${figure.noun}`, result: testResult })),
    ...leading(trainingResults).map((figure) => ({
      figure,
      title: `Training ${figure.noun}`,
      result: trainingResult,
    })),
  ];
  const row = (runs, name, className) =>
    tableRow(
      [
        [name, runs.length === 1 && element("div", "faint", stateView(runs[0]))],
        ...columns.map(({ figure, result }) => result(runs, figure)?.view ?? "–"),
        ...sweptKeys().map(
          (key) => className !== "seed" && element("div", "setting", settingText(runs[0], key)),
        ),
        element("div", "faint", duration(mean(runs.map((run) => run.seconds)))),
      ],
      className,
    );
  const rowsOf = (family) => {
    const name = element("span", "name", swatch(family.colour), familyLabel(family));
    name.title = family.runs.map((run) => run.path).join("\n");
    const seeds = family.runs.length > 1 ? family.runs : [];
    return [
      row(family.runs, name, "family"),
      seeds.map((run) => row([run], `seed ${run.settings.seed}`, "seed")),
    ];
  };
  const headings = [
    "Run",
    ...columns.map((column) => column.title),
    ...sweptKeys().map((key) => element("code", "", key)),
    "Training time",
  ];
  const reasons = distinct(page.runs.map((run) => stateOf(run).reason))
    .filter(Boolean)
    .map((reason) => {
      const names = page.runs.filter((run) => stateOf(run).reason === reason).map((run) => run.name);
      return element("p", "reason", element("b", "", names.join(", ")), " – ", reason);
    });
  const hasSeeds = page.families.some((family) => family.runs.length > 1);
  return element(
    "div",
    "card",
    table("comparison", headings, bestFirst(columns[0]).map(rowsOf)),
    note(
      columns.some((column) => column.result === trainingResult) &&
        "Training figures are means of a run's first steps and of its last. ",
      sweptKeys().length > 0 &&
        `The runs differ in ${counted(sweptKeys().length, "setting")}${hasSeeds ? ", beside the seed" : ""}.`,
      !sweptKeys().length && `The runs have the same settings${hasSeeds ? ", apart from the seed" : ""}.`,
    ),
    reasons,
  );
}

function bestFirst(column) {
  const merit = (family) => {
    const value = column?.result(family.runs, column.figure)?.value;
    return isKnown(value) ? value * (column.figure.isCost ? -1 : 1) : -Number.MAX_VALUE;
  };
  return [...page.families].sort((a, b) => merit(b) - merit(a));
}

function testResult(runs, figure) {
  const milestones = testMilestones(runs, figure.test);
  const latest = milestones.at(-1);
  if (!latest) return null;
  const behind = latest.seeds < runs.length && `only ${latest.seeds} of ${runs.length} seeds`;
  const detail = [behind, certainty(latest, figure)].filter(Boolean).join("; ");
  const view = [
    element("b", "", arrowed(milestones, figure)),
    untestedNotice(runs, milestones),
    element("div", "faint", detail),
  ];
  return { value: latest.value, view };
}

function trainingResult(runs, figure) {
  const ends = runs.map((run) => trainingEnds(run, figure.training)).filter((own) => own.length);
  if (!ends.length) return null;
  const average = (index) => ({ value: mean(ends.map((own) => own.at(index).value)) });
  const points = ends.some((own) => own.length > 1) ? [average(0), average(-1)] : [average(0)];
  return { value: points.at(-1).value, view: element("b", "", arrowed(points, figure)) };
}

function showLegend() {
  const entry = (family) => {
    const button = element("button", "", swatch(family.colour), familyLabel(family));
    button.title = "Show or hide it in the charts";
    button.ariaPressed = !view.hiddenFamilies.has(family.index);
    button.onclick = () => {
      if (!view.hiddenFamilies.delete(family.index)) view.hiddenFamilies.add(family.index);
      button.ariaPressed = !view.hiddenFamilies.has(family.index);
      showCharts();
    };
    return button;
  };
  fill(find("#legend"), page.families.length > 1 && page.families.map(entry));
}
