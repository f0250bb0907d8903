// Draws the report. Text from users and models only ever becomes text nodes.
"use strict";

const runs = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#3b6fe0", "#e07b2a", "#12915a", "#b04fc9", "#d9483b", "#1a9db3", "#8a7a22", "#7b8496"];
const percent = (share) => `${+(100 * share).toFixed(1)}%`;
const number = (value) => String(+value.toPrecision(4));

// Each chart: its title, how to print a value, and its figures with their labels.
const LEAD = [
  ["Accuracy", percent, { eval_accuracy: "test", accuracy: "training" }],
  ["Reward", number, { eval_reward: "test", reward: "training" }],
  ["Loss on examples", number, { eval_loss: "test", example_loss: "training" }],
  ["KL to the teacher", number, { eval_teacher_kl: "test", teacher_kl: "training" }],
];
const HEADLINES = ["eval_accuracy", "eval_reward", "eval_loss", "eval_teacher_kl", "reward", "example_loss", "teacher_kl"];
const REST = [
  ["Tokens in a reply", number, { completion_length: "mean", completion_length_max: "longest" }],
  ["KL to the reference", number, { kl: "" }],
  ["Entropy", number, { entropy: "" }],
  ["Clipped and truncated", percent, { clipped_share: "tokens clipped", truncated_share: "replies truncated" }],
  ["Seconds in a step", number, { rollout_seconds: "sampling", update_seconds: "update" }],
  ["Gradient norm", number, { grad_norm: "" }],
  ["Signal", percent, { trained_share: "rows trained", no_signal_share: "groups without one" }],
  ["Load of the busiest expert, in averages", number, { expert_imbalance: "" }],
  ["Each reward", number, matching(/^rewards\/(.*)$/)],
  ["Reward by role", number, matching(/^roles\/(.*)\/reward$/)],
  ["Accuracy on each test set", percent, matching(/^eval_sets\/(.*)\/accuracy$/)],
  ["Reward on each test set", number, matching(/^eval_sets\/(.*)\/reward$/)],
  ["Test accuracy by kind", percent, matching(/^eval_by\/(.*)\/accuracy$/)],
  ["Turns in an episode", number, runs.some((run) => run.series.turns?.[1].some((n) => n > 1)) ? { turns: "" } : {}],
];

function matching(pattern) {
  const names = runs.flatMap((run) => Object.keys(run.series));
  return Object.fromEntries(names.map((name) => pattern.exec(name)).filter(Boolean).map(([name, label]) => [name, label]));
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function section(id) {
  return document.getElementById(id);
}

function headline(run, index) {
  const name = HEADLINES.find((name) => run.series[name]) ?? "reward";
  const print = name === "eval_accuracy" ? percent : number;
  const values = run.series[name]?.[1] ?? [];
  const [steps, seconds] = run.series.seconds ?? [[], []];
  const minutes = seconds.reduce((sum, value) => sum + value, 0) / 60;
  const what = name.replace("eval_", "test ").replace("_kl", " KL").replace("example_", "");
  const title = element("h3", "", run.name);
  title.style.color = COLOURS[index % COLOURS.length];
  return element("div", "card", title,
    element("div", "big", values.length ? `${print(values[0])} → ${print(values.at(-1))}` : "No results yet"),
    element("div", "faint", `${what}, over ${steps.length} steps and ${minutes.toFixed(1)} minutes of training`),
    element("div", "faint", `${run.settings.model} · ${run.settings["algorithm.preset"]}`));
}

// One run tells its figures apart by colour; several runs have a colour each, and dashes for the figures.
function chart(parent, height, [title, print, labels]) {
  const [tables, series, bands] = [[], [{ label: "step" }], []];
  const value = (_, figure) => (figure == null ? "" : print(figure));
  const add = (table, options) => (tables.push(table), series.push({ spanGaps: true, value, ...options }) - 1);
  runs.forEach((run, r) => Object.entries(labels).forEach(([name, label], f) => {
    if (!run.series[name]) return;
    const stroke = COLOURS[(runs.length > 1 ? r : f) % COLOURS.length];
    label = [runs.length > 1 ? run.name : "", label].join(" ").trim() || "value";
    const dash = runs.length > 1 && f > 0 ? [2 + 2 * f, 4] : [];
    add(run.series[name], { label, stroke, dash, width: f ? 1.25 : 2, points: { show: run.series[name][0].length < 30 } });
    if (run.series[`${name}_interval/0`]) {
      const edge = (end) => add(run.series[`${name}_interval/${end}`], { class: "edge", points: { show: false } });
      bands.push({ series: [edge(1), edge(0)], fill: `${stroke}24` });
    }
  }));
  if (!tables.length) return null;
  const card = parent.appendChild(element("div", "card", element("h3", "", title + (bands.length ? ", with its 95% interval" : ""))));
  const axis = { stroke: "#8590a2", grid: { stroke: "#8590a228", width: 1 }, ticks: { show: false } };
  const axes = [{ ...axis, size: 28, incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((p) => [1, 2, 5].map((m) => m * 10 ** p)) },
    { ...axis, size: 58, values: (_, ticks) => ticks.map(print) }];
  return () => {
    const size = () => ({ width: card.clientWidth - 28, height });
    const legend = { markers: { dash: (_, index) => (series[index].dash?.length ? "dotted" : "solid") } };
    const options = { ...size(), series, bands, axes, legend, scales: { x: { time: false } } };
    const plot = new uPlot(options, uPlot.join(tables), card);
    addEventListener("resize", () => plot.setSize(size()));
  };
}

function settingsTable(keys) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
  return element("table", "settings", row("th", ["", ...runs.map((run) => run.name)]),
    ...keys.map((key) => row("td", [key, ...runs.map((run) => text(run.settings[key]))])));
}

function showSettings() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differs = (key) => key !== "output" && new Set(runs.map((run) => JSON.stringify(run.settings[key]))).size > 1;
  const different = keys.filter(differs);
  const card = section("settings").appendChild(element("div", "card"));
  if (runs.length > 1) card.append(different.length ? settingsTable(different) : "The runs have the same settings.");
  card.append(element("details", "", element("summary", "", "All settings"), settingsTable(keys)));
}

function turnView(line, showsContext, isOfSeveral) {
  const sign = line.advantage > 0 ? "good" : line.advantage < 0 ? "bad" : "";
  const notes = [line.finish === "length" && "truncated", line.invalid && "invalid", !line.kept && "not trained on"];
  return element("div", "turn",
    ...(showsContext ? [element("pre", "context", line.context)] : []),
    element("pre", "reply", line.text),
    element("div", "faint", isOfSeveral ? `turn ${line.turn + 1}, ${line.role} · ` : "",
      `reward ${line.reward == null ? "unscored" : number(line.reward)} · `,
      element("b", sign, `advantage ${line.advantage > 0 ? "+" : ""}${line.advantage.toFixed(2)}`),
      ...notes.filter(Boolean).map((note) => ` · ${note}`)));
}

function groupView(lines) {
  const episodes = [...new Set(lines.map((line) => line.sample))].map((n) => lines.filter((line) => line.sample === n));
  const opening = lines[0].context;
  return [element("div", "card", element("pre", "context", opening)), ...episodes.map((turns) => element("div", "card",
    ...turns.map((line) => turnView(line, line.turn > 0 || line.context !== opening, turns.length > 1))))];
}

function showGroups() {
  const groups = runs.flatMap((run) => run.groups.map((lines) => ({ run, lines })));
  const label = ({ run, lines: [first] }) => `${runs.length > 1 ? `${run.name}, ` : ""}step ${first.step}, task ${first.task}`;
  const [chooser, view] = [element("select", "", ...groups.map((group) => new Option(label(group)))), element("div", "")];
  chooser.ariaLabel = "Group";
  chooser.onchange = () => view.replaceChildren(...groupView(groups[chooser.selectedIndex].lines));
  section("groups").append(chooser, element("span", "faint", " a sample from all along the run"), view);
  section("groups").hidden = !groups.length;
  if (groups.length) chooser.onchange();
}

document.title = document.querySelector("h1").textContent = runs.map((run) => run.name).join(" and ");
section("headline").append(...runs.map(headline));
// A chart's width is known only once all cards are in their grid.
[...LEAD.map((one) => chart(section("lead"), 260, one)), ...REST.map((one) => chart(section("charts"), 170, one))]
  .forEach((draw) => draw?.());
section("warnings").append(...runs.flatMap((run) => run.warnings.map(({ step, warning }) =>
  element("div", "card", element("div", "faint", `${run.name}, step ${step}`), element("pre", "", warning)))));
section("warnings").hidden = runs.every((run) => !run.warnings.length);
showSettings();
showGroups();
