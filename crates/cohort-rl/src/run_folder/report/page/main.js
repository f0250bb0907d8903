// Puts the page together, and keeps the reader's place when it changes.

/** Text must not change while it is read, so these wait with newer steps until they are off the screen. */
const READING = new Map([
  ["#answers", showAnswers],
  ["#changes", showChanges],
  ["#groups", showGroups],
]);

function showSummary() {
  fill(find("#summary"), page.runs.length === 1 ? runSummary(page.runs[0]) : comparisonSummary());
}

function showReading(selector) {
  READING.get(selector)();
  find(`${selector} .newer`).hidden = true;
}

function showFigures() {
  showHeading();
  showSummary();
  showLegend();
  showCharts();
  showWarnings();
}

function chooseRange(range) {
  view.range = range;
  const reset = find("#whole-run");
  reset.hidden = !range;
  fill(reset, range && `${capitalised(stepSpan(range.from, range.to))} ✕`);
  keepingPlace(() => {
    showCharts();
    showReading("#answers");
  });
}

function isOnScreen(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > find("#toolbar").offsetHeight && top < innerHeight;
}

/** Whatever `change` adds or removes above the screen, what is on it stays where it is. */
function keepingPlace(change) {
  const landmarks = [...document.querySelectorAll("section, .chart")].filter(
    (node) => node.checkVisibility?.() !== false && isOnScreen(node),
  );
  const anchor = landmarks.find((node) => node.getBoundingClientRect().top >= 0) ?? landmarks[0];
  const before = anchor?.getBoundingClientRect().top;
  const isAtTop = scrollY === 0;
  change();
  if (anchor?.isConnected && !isAtTop) scrollBy(0, anchor.getBoundingClientRect().top - before);
}

function catchUpOffScreen() {
  for (const selector of READING.keys()) {
    const isWaiting = !find(`${selector} .newer`).hidden;
    const isRead = isOnScreen(find(selector)) && find(`${selector} .sample`);
    if (isWaiting && !isRead) showReading(selector);
  }
}

function takeNewer(data) {
  const progress = () =>
    JSON.stringify(page.runs.map((run) => [run.status.step, run.tests.steps.length, run.is_behind]));
  const settings = () => JSON.stringify(page.runs.map((run) => run.settings));
  const earlier = { progress: progress(), settings: settings() };
  adopt(data);
  keepingPlace(() => {
    showFigures();
    if (settings() !== earlier.settings) showSettings();
    if (progress() !== earlier.progress)
      document.querySelectorAll(".newer").forEach((button) => (button.hidden = false));
    catchUpOffScreen();
  });
}

function tick() {
  const hasFallenSilent = page.runs.some((run) => stateOf(run).kind === "silent") && !find(".state.silent");
  if (!hasFallenSilent && !find(".newer:not([hidden])")) return;
  keepingPlace(() => {
    if (hasFallenSilent) showSummary();
    catchUpOffScreen();
  });
}

function wireControls() {
  wireAnswers();
  for (const selector of READING.keys()) {
    const show = () => showReading(selector);
    find(`${selector} .newer`).onclick = show;
    document.querySelectorAll(`${selector} select`).forEach((menu) => (menu.onchange = show));
    document.querySelectorAll(`${selector} .search`).forEach((field) => (field.oninput = show));
  }
  // In a notebook's frame, a link to a section would load the notebook.
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      find(link.getAttribute("href")).scrollIntoView();
    };
  }
  find("#whole-run").onclick = () => chooseRange(null);
  find("#smoothing input").onchange = ({ target }) => {
    view.smooths = target.checked;
    keepingPlace(showCharts);
  };
}

if (isDataFrame()) {
  handDataOver();
} else {
  adopt(JSON.parse(ownData()));
  find("main").hidden = false;
  wireControls();
  showFigures();
  READING.forEach((show) => show());
  showSettings();
  followFile(takeNewer, tick);
}
