// Shows one sample: a reply or an episode, with what the rewards and the algorithm made of it.

const rewardText = (reward) => (isKnown(reward) ? number(reward) : "unscored");

/** Starts scrolled to its end, where the question is. */
const promptView = (text, pattern) =>
  element("div", "prompt", element("pre", "", highlighted(text, pattern)));
const replyView = (text, pattern) => element("pre", "reply", highlighted(text, pattern));

function goldView(answer, pattern) {
  return (
    isKnown(answer) &&
    element(
      "div",
      "gold",
      element("span", "faint", "Gold answer "),
      element("code", "", highlighted(answer, pattern)),
    )
  );
}

function advantageView(advantage) {
  const rounded = Math.abs(advantage) < 1e-6 ? 0 : advantage;
  return element(
    "span",
    `advantage ${rounded > 0 ? "good" : rounded < 0 ? "bad" : "faint"}`,
    `advantage ${signed(rounded)}`,
  );
}

/** The rewards of the settings come first, and in their order. */
function partsView(run, parts) {
  const rewards = [run.settings.reward ?? []].flat();
  const partView = ([name, value], index) => {
    const weight =
      index < rewards.length
        ? (rewards[index].weight ?? 1) * (run.settings["algorithm.reward_weights"]?.[index] ?? 1)
        : 1;
    const weighted = isKnown(value) && weight !== 1 && ` × ${number(weight)}`;
    return element(
      "span",
      "part",
      `${name} `,
      element("b", "", isKnown(value) ? number(value) : "none"),
      weighted,
    );
  };
  return Object.entries(parts).map(partView);
}

/** What all turns share stands once, above them. `opening` goes before the first turn, and `closing` after the last. */
function sampleView(run, sample, { place, opening, closing, pattern }) {
  const { turns } = sample;
  const isEpisode = turns.length > 1;
  const varies = (field) => distinct(turns.map((turn) => turn[field])).length > 1;
  const hasStepRewards =
    isKnown(run.settings["workflow.env"]) || turns.some((turn) => turn.step_reward !== 0);
  const notesOf = (turn) => (turn.notes ?? []).map((text) => element("span", "flag", text));
  const turnView = (turn, index) =>
    element(
      "div",
      "turn",
      isKnown(turn.context) && promptView(turn.context, pattern),
      isEpisode &&
        element(
          "div",
          "facts",
          element("span", "faint", `Turn ${index + 1}${varies("role") ? `, ${turn.role}` : ""}`),
          hasStepRewards && element("span", "own-reward", `turn reward ${number(turn.step_reward)}`),
          varies("reward") && element("span", "own-reward", `role's reward ${rewardText(turn.reward)}`),
          varies("advantage") && advantageView(turn.advantage),
          notesOf(turn),
        ),
      replyView(turn.text, pattern),
    );
  const facts = element(
    "div",
    "facts",
    element(
      "b",
      "total",
      isKnown(sample.reward)
        ? `${isEpisode ? "Total reward" : "Reward"} ${number(sample.reward)}`
        : "Unscored",
    ),
    isKnown(sample.success) &&
      element(
        "span",
        `outcome ${sample.success ? "good" : "bad"}`,
        sample.success ? "succeeded" : "did not succeed",
      ),
    partsView(run, sample.parts),
    !varies("advantage") && advantageView(sample.advantage),
    !isEpisode && notesOf(turns[0]),
    element("span", "place faint", place),
  );
  return element("div", "card sample", facts, opening, turns.map(turnView), closing);
}

/** Why a run has no samples to show. */
function lackOfSamples(run) {
  if (run.is_behind) return "The samples are still being read from the log.";
  if (run.settings["save.rollouts"] === 0) return "This run logs no samples, because of save.rollouts=0.";
  if (run.chosen.length)
    return "No sample of this run has a reward to rank it by. Some of them are under Groups.";
  return "example_loss" in run.training.columns
    ? "Supervised steps learn from examples, and sample no answers."
    : "No samples have been logged.";
}
