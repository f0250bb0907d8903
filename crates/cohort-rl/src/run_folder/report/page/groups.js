// One group at a time: its prompt once, and its samples from the highest reward to the lowest.

/** The group that the reader has picked stays on offer, even when a later page has dropped it. */
let pickedGroup = null;

function showGroups() {
  const section = find("#groups");
  const run = chosenRun(section);
  const options = run.chosen.map(({ kept }) => {
    const group = run.groups[kept[0].group];
    const label = `Step ${whole(group.step)}, task ${group.task}`;
    return { value: `${run.index} ${label}`, label, runIndex: run.index, group, samples: kept };
  });
  if (pickedGroup?.runIndex === run.index && !options.some((option) => option.value === pickedGroup.value)) {
    options.push(pickedGroup);
    options.sort((a, b) => a.group.step - b.group.step);
  }
  pickedGroup = offer(section.querySelector(".group"), options);
  fill(
    section.querySelector(".content"),
    pickedGroup ? groupView(run, pickedGroup) : note(lackOfSamples(run)),
  );
}

function groupView(run, { group, samples, label }) {
  const missing = group.size - samples.length;
  const views = samples.map((sample) => sampleView(run, sample, { place: `sample ${sample.sample}` }));
  if (missing) {
    const text = `${counted(missing, "sample")} between the ${samples.length / 2} highest and the ${samples.length / 2} lowest`;
    views.splice(
      samples.length / 2,
      0,
      element("p", "gap", `The page leaves out ${text}; rollouts.jsonl has all.`),
    );
  }
  const facts = `${counted(group.size, "sample")}${isKnown(group.mean) ? `, with a mean reward of ${number(group.mean)}` : ""}`;
  return [
    note(
      "The samples of one task are a group, and training favours those that beat the others. Of each stretch of the run, the page holds the group whose rewards lie furthest apart.",
    ),
    element(
      "div",
      "card task",
      element("div", "facts", element("b", "", label), element("span", "size faint", facts)),
      promptView(group.prompt),
      goldView(group.answer),
    ),
    element("div", "samples", views),
  ];
}
