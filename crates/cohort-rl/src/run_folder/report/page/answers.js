// The highest and the lowest answers of a stretch of the run, and how each reward moved in it.

function showAnswers() {
  const section = find("#answers");
  const run = chosenRun(section);
  const range = shownRange();
  for (const end of ["from", "to"]) {
    const field = section.querySelector(`.${end}`);
    if (field !== document.activeElement) field.value = range[end];
  }
  section.classList.toggle("empty", !run.extremes.stretches.length);
  fill(
    section.querySelector(".content"),
    rewardChanges(run, range),
    answersView(run, range, searchPattern(section.querySelector(".search"))),
  );
}

function answersView(run, range, pattern) {
  const { depth } = run.extremes;
  if (!run.extremes.stretches.length) return note(lackOfSamples(run));
  const stretches = run.extremes.stretches.filter(
    (stretch) => stretch.last >= range.from && stretch.first <= range.to,
  );
  if (!stretches.length) return note(`No scored sample was logged in ${stepSpan(range.from, range.to)}.`);
  const kept = stretches.flatMap((stretch) => stretch.kept);
  const scored = sum(stretches.map((stretch) => stretch.count));
  const textsOf = (sample) => [
    run.groups[sample.group].prompt,
    run.groups[sample.group].answer,
    ...sample.turns.flatMap((turn) => [turn.context, turn.text]),
  ];
  const found = pattern
    ? kept.filter((sample) => textsOf(sample).some((text) => pattern.test(text ?? "")))
    : kept;
  // Below that depth, a sample that the page lacks could rank above one that it has.
  const reach = pattern || kept.length === scored ? found.length : depth;
  const column = (name, direction) => {
    const ranked = [...found].sort((a, b) => direction * (b.reward - a.reward || b.advantage - a.advantage));
    const answerView = ([sample, ...alike]) => {
      const { step, task, prompt, answer } = run.groups[sample.group];
      const opening = !isKnown(sample.turns[0].context) && promptView(prompt, pattern);
      const place = `step ${whole(step)}, task ${task}, sample ${sample.sample}${alike.length ? ` and ${alike.length} more like it` : ""}`;
      return sampleView(run, sample, { place, opening, closing: goldView(answer, pattern), pattern });
    };
    const title = `${capitalised(name)} ${pattern ? "matches" : "rewards"}`;
    return element(
      "div",
      name,
      element("h3", "", title),
      growingList(name, foldAlike(ranked.slice(0, reach)), answerView),
    );
  };
  const { first } = stretches[0];
  const { last } = stretches.at(-1);
  const every = run.settings["save.rollouts"];
  const sentences = [
    `${capitalised(stepSpan(first, last))}: ${counted(scored, "scored sample")}.`,
    (first < range.from || last > range.to) && "The page cannot divide the run more finely.",
    every > 1 && `The run logs the samples of one step in ${every}.`,
    kept.length < scored &&
      `The page holds ${whole(kept.length)} of them, which include the ${depth} highest and the ${depth} lowest; rollouts.jsonl has all.`,
    pattern &&
      `${whole(found.length)} of ${kept.length < scored ? "those on the page" : "them"} ${found.length === 1 ? "matches" : "match"}.`,
    !kept.some((sample) => isKnown(run.groups[sample.group].answer)) &&
      "The log has no gold answers for them.",
  ];
  return [
    note(sentences.filter(Boolean).join(" ")),
    found.length > 0 && element("div", "columns", column("highest", 1), column("lowest", -1)),
  ];
}

/** A group often has the same answer many times, which would fill a list. */
function foldAlike(samples) {
  const alike = new Map();
  for (const sample of samples) {
    const key = JSON.stringify([sample.group, sample.parts, sample.turns]);
    alike.set(key, [...(alike.get(key) ?? []), sample]);
  }
  return [...alike.values()];
}

/** With several rewards, this tells which of them the total rose by. */
function rewardChanges(run, range) {
  const names = Object.keys(run.training.columns).filter((name) => name.startsWith("rewards/"));
  const [start, end] = trainingEnds(run, "reward", range);
  if (names.length < 2 || !end) return null;
  const row = (name, label) => {
    const values = [start, end].map(({ from, to }) =>
      run.training.columns[name].filter(
        (value, index) => isKnown(value) && isShown(run.training.steps[index], { from, to }),
      ),
    );
    const [before, after] = values.map((some) => (some.length ? mean(some) : null));
    const change = isKnown(before) && isKnown(after) ? signed(+(after - before).toFixed(6)) : "–";
    return tableRow([label, rewardText(before), rewardText(after), element("b", "", change)]);
  };
  const headings = [
    "Mean of each reward, before weighting",
    ...[start, end].map(({ from, to }) => capitalised(stepSpan(from, to))),
    "Change",
  ];
  const rows = [
    names.map((name) => row(name, name.replace("rewards/", ""))),
    row("reward", element("b", "", "Weighted total")),
  ];
  return element("div", "card", table("reward-changes", headings, rows));
}

function wireAnswers() {
  const section = find("#answers");
  const from = section.querySelector(".from");
  const to = section.querySelector(".to");
  from.onchange = to.onchange = () => {
    const all = wholeRange();
    const ends = [from.value || all.from, to.value || all.to].map((step) => Math.max(0, Math.round(step)));
    chooseRange({ from: lowest(ends), to: highest(ends) });
  };
  const chooseEnd = (index) => {
    const end = trainingEnds(chosenRun(section), "reward").at(index);
    chooseRange(end ? { from: end.from, to: end.to } : null);
  };
  section.querySelector(".start").onclick = () => chooseEnd(0);
  section.querySelector(".end").onclick = () => chooseEnd(-1);
  section.querySelector(".all").onclick = () => chooseRange(null);
}
