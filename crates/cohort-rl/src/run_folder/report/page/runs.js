// What the page is about. Runs that differ only in their seed form a family, which has one curve and one colour.

const page = { data: null, runs: [], families: [], differing: [] };
/** What the reader has chosen. A `range` is `{ from, to }`, in steps. */
const view = { range: null, smooths: true, hiddenFamilies: new Set() };

function adopt(data) {
  const ownNames = ownParts(data.runs.map((run) => run.path));
  const names = shortened(ownNames);
  page.data = data;
  page.runs = data.runs.map((run, index) => ({
    ...run,
    index,
    ownName: ownNames[index],
    name: names[index],
  }));
  page.differing = settingKeys().filter(
    (key) => distinct(page.runs.map((run) => settingText(run, key))).length > 1,
  );
  // A setting that only some runs have is seldom the one that was varied.
  const lacking = (key) => page.runs.filter((run) => !isKnown(run.settings[key])).length;
  page.differing.sort((a, b) => lacking(a) - lacking(b));
  page.families = gatherFamilies();
}

/** Those that some run gives a value. */
function settingKeys() {
  const keys = distinct(page.runs.flatMap((run) => Object.keys(run.settings)));
  return keys.filter((key) => key !== "output" && page.runs.some((run) => isKnown(run.settings[key])));
}

function settingText(run, key) {
  const text = (value) => {
    if (Array.isArray(value)) return `[${value.map(text).join(", ")}]`;
    if (typeof value === "number" && value !== 0 && Math.abs(value) < 1e-3) return value.toExponential();
    // The Python package stores data in each run's own folder, under a hash of its content.
    return typeof value === "string"
      ? value.replace(/^\/.*\/(inputs\/[0-9a-f]{8,}\b)/, "$1")
      : JSON.stringify(value);
  };
  return isKnown(run.settings[key]) ? text(run.settings[key]) : "–";
}

const sweptKeys = () => page.differing.filter((key) => key !== "seed");

function gatherFamilies() {
  const families = [];
  for (const run of page.runs) {
    const isSibling = (other) =>
      other.settings.seed !== run.settings.seed &&
      sweptKeys().every((key) => settingText(other, key) === settingText(run, key));
    run.family = families.find((family) => family.runs.every(isSibling));
    if (!run.family) {
      run.family = { index: families.length, colour: colourOf(families.length), runs: [] };
      families.push(run.family);
    }
    run.family.runs.push(run);
  }
  shortened(families.map(familyName)).forEach((name, index) => (families[index].name = name));
  return families;
}

function familyName({ runs }) {
  if (runs.length === 1) return runs[0].ownName;
  const shared = sharedWords(runs.map((run) => run.ownName)).filter((word) => word !== "seed");
  const swept = sweptKeys().map((key) => `${key.split(".").at(-1)}=${settingText(runs[0], key)}`);
  return shared.join("-") || swept.join(" ") || "all runs";
}

const familyLabel = (family) =>
  family.runs.length > 1 ? `${family.name} (${family.runs.length} seeds)` : family.name;

/** From the first step that any run has logged to the last. */
function wholeRange() {
  const steps = page.runs.flatMap((run) => [
    run.first_step,
    run.tests.steps[0],
    run.training.steps.at(-1),
    run.tests.steps.at(-1),
  ]);
  const known = steps.filter(isKnown);
  return known.length ? { from: lowest(known), to: highest(known) } : { from: 0, to: 0 };
}

const shownRange = () => view.range ?? wholeRange();
const isShown = (step, range) => range.from <= step && step <= range.to;

/** The run that a section's menu names. */
function chosenRun(section) {
  const options = page.runs.map((run) => ({ value: run.index, label: run.name }));
  return page.runs[offer(section.querySelector(".run"), options).value];
}
