// Turns the logged columns into what a chart draws: a family's training curve, and its test points.

const LONGEST_UNSMOOTHED = 50;
/** A moving average spans this share of the points in view. */
const SMOOTHING_SHARE = 1 / 25;

/** An odd number of points, the same for all curves. */
function smoothingWindow() {
  const range = shownRange();
  const points = highest(
    page.runs.map((run) => run.training.steps.filter((step) => isShown(step, range)).length),
  );
  return points > LONGEST_UNSMOOTHED ? 2 * Math.round((points * SMOOTHING_SHARE) / 2) + 1 : 1;
}

/** Centred, so it does not lag. Where nothing was logged, there is no average either. */
function movingAverage(values, window) {
  const sums = [0];
  const counts = [0];
  for (const value of values) {
    sums.push(sums.at(-1) + (value ?? 0));
    counts.push(counts.at(-1) + isKnown(value));
  }
  return values.map((value, index) => {
    const from = Math.max(0, index - (window - 1) / 2);
    const to = Math.min(values.length, index + (window + 1) / 2);
    return isKnown(value) ? (sums[to] - sums[from]) / (counts[to] - counts[from]) : null;
  });
}

/** A warm start and the RL after it are smoothed apart. */
function smoothed(run, name, window) {
  const values = run.training.columns[name];
  if (window === 1) return values;
  const border = run.training.steps.findIndex((step) => step > (run.end_of_warm_start ?? 0));
  return [values.slice(0, border), values.slice(border)].flatMap((stage) => movingAverage(stage, window));
}

/** For each step in any of the runs' tables, `{ step, entries }`. `entryOf(run, index)` may give null for none. */
function byStep(runs, tableName, entryOf) {
  const entries = new Map();
  for (const run of runs) {
    run[tableName].steps.forEach((step, index) => {
      if (!entries.has(step)) entries.set(step, []);
      const entry = entryOf(run, index);
      if (entry) entries.get(step).push(entry);
    });
  }
  return Array.from(entries, ([step, entries]) => ({ step, entries })).sort((a, b) => a.step - b.step);
}

/** A point for each step. Of several seeds it has the mean, and `low` and `high` are their extremes. */
function trainingCurve(family, name, window) {
  const runs = family.runs.filter((run) => name in run.training.columns);
  const lines = new Map(runs.map((run) => [run, smoothed(run, name, window)]));
  const entryOf = (run, index) => {
    const logged = run.training.columns[name][index];
    return isKnown(logged) ? { logged, drawn: lines.get(run)[index] } : null;
  };
  return byStep(runs, "training", entryOf).map(({ step, entries }) => {
    if (!entries.length) return { step, value: null, logged: null, low: null, high: null, seeds: 0 };
    const drawn = entries.map((entry) => entry.drawn);
    const logged = mean(entries.map((entry) => entry.logged));
    return {
      step,
      value: mean(drawn),
      logged,
      low: lowest(drawn),
      high: highest(drawn),
      seeds: entries.length,
    };
  });
}

/** Of one run, `low` and `high` are the ends of its 95% interval, if it has one. Of several, their extremes. */
function testPoints(runs, name) {
  const entryOf = ({ tests: { columns } }, index) => {
    const at = (column) => columns[column]?.[index] ?? null;
    const count = /(accuracy|^eval_reward|^eval_loss|^eval_teacher_kl)$/.test(name)
      ? at(name.replace(/(accuracy|reward|loss|teacher_kl)$/, "count"))
      : null;
    return isKnown(at(name))
      ? { value: at(name), low: at(`${name}_interval/0`), high: at(`${name}_interval/1`), count }
      : null;
  };
  const tested = byStep(name ? runs : [], "tests", entryOf).filter(({ entries }) => entries.length);
  return tested.map(({ step, entries }) => {
    if (entries.length === 1) return { step, ...entries[0], seeds: 1 };
    const values = entries.map((entry) => entry.value);
    return {
      step,
      value: mean(values),
      low: lowest(values),
      high: highest(values),
      count: null,
      seeds: entries.length,
    };
  });
}

/** The first step that goes into the point at `step`. */
function firstStepOfPoint(step, run) {
  const width = page.data.steps_per_point;
  return Math.max((Math.ceil(step / width) - 1) * width + 1, run.first_step);
}
