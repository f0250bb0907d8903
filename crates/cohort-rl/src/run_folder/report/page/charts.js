// Lays the charts out. Each is drawn only when it comes near the screen, and again when it is out of date.

/** By the columns that they draw. They outlast updates, so that nothing jumps. */
const charts = new Map();

const nearScreen = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      const chart = charts.get(target.dataset.key);
      chart.isNear = isIntersecting;
      refreshChart(chart);
    }
  },
  { rootMargin: "300px" },
);

const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries.filter(({ target }) => target.clientWidth > 0)) {
    const { plot } = charts.get(target.dataset.key);
    if (plot && plot.width !== target.clientWidth)
      plot.setSize({ width: target.clientWidth, height: target.clientHeight });
  }
});

function showCharts() {
  const window = smoothingWindow();
  const cardOf = (figure) => chartCard(figure, view.smooths ? window : 1);
  const figures = otherFigures();
  const topicView = (topic) => {
    const own = figures.filter((figure) => figure.topic === topic);
    return (
      own.length > 0 &&
      disclosure(topic.name, () => element("div", "grid small", own.map(cardOf)), topic.isOpen)
    );
  };
  const results = RESULTS.filter((figure) => page.runs.some((run) => hasFigure(run, figure)));
  fill(
    find("#lead"),
    element("div", "grid", results.map(cardOf)),
    results.length > 0 && note(chartKey(view.smooths ? window : 1)),
  );
  fill(find("#metrics .content"), [...TOPICS, CONSTANT].map(topicView));
  find("#smoothing").hidden = window === 1;
  charts.forEach(refreshChart);
}

function chartKey(window) {
  const width = page.data.steps_per_point;
  const hasSeeds = page.families.some((family) => family.runs.length > 1);
  const sentences = [
    `Lines are of the training data${window > 1 ? `, as a moving average of ${whole(window * width)} steps` : ""}.`,
    width > 1 && `To keep the page small, it holds only the mean of every ${width} steps.`,
    page.runs.some((run) => run.tests.steps.length) && "Dots are tests.",
    hasSeeds && "Several seeds are drawn as their mean, with a band or a bar from the lowest to the highest.",
    page.families.some(
      (family) => family.runs.length === 1 && "eval_accuracy" in family.runs[0].tests.columns,
    ) && `${hasSeeds ? "A single run's bar" : "A bar"} is the 95% interval.`,
    warmStartEnds().length > 0 && "The dashed line ends the warm start.",
    "Drag across a chart to choose a stretch of steps.",
  ];
  return sentences.filter(Boolean).join(" ");
}

function chartCard(figure, window) {
  const key = `${figure.training} ${figure.test}`;
  if (!charts.has(key)) charts.set(key, newChart(key));
  const chart = Object.assign(charts.get(key), { figure, window, isOutdated: true });
  const has = (tableName, name) => page.runs.some((run) => name in run[tableName].columns) && name;
  const fields = [has("training", figure.training), has("tests", figure.test)].filter(Boolean);
  const names = fields.map((name) => element("code", "", name === "example_loss" ? "loss" : name));
  fill(chart.heading, element("h3", "", figure.title), element("span", "fields faint", names));
  return chart.card;
}

function newChart(key) {
  const heading = element("div", "heading");
  const holder = element("div", "plot");
  holder.dataset.key = key;
  holder.ondblclick = () => chooseRange(null);
  nearScreen.observe(holder);
  resizing.observe(holder);
  return { heading, holder, card: element("div", "card chart", heading, holder), plot: null, isNear: false };
}

function refreshChart(chart) {
  if (!chart.isNear || !chart.isOutdated || !chart.holder.clientWidth) return;
  chart.plot?.destroy();
  chart.plot = drawChart(chart.holder, chart.figure, layersOf(chart.figure, chart.window));
  chart.isOutdated = false;
}
