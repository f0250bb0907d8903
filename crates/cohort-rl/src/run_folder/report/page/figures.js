// Gives every logged metric a chart: its title, its topic, and the columns that it draws.

/** Those that say how the model does. The first that a run has is its result. */
const RESULTS = [
  { training: "accuracy", test: "eval_accuracy", title: "Accuracy", noun: "accuracy", print: percent },
  { training: "reward", test: "eval_reward", title: "Reward", noun: "reward", print: number },
  {
    training: "example_loss",
    test: "eval_loss",
    title: "Loss on examples",
    noun: "loss",
    print: number,
    isCost: true,
  },
  {
    training: "teacher_kl",
    test: "eval_teacher_kl",
    title: "KL to the teacher",
    noun: "KL to the teacher",
    print: number,
    isCost: true,
  },
];

/** A metric belongs to the first topic that has a title for it, or else to the first whose pattern it fits. */
const TOPICS = [
  { name: "Each reward", pattern: /^(rewards|logged)\//, isOpen: true, titles: {} },
  {
    name: "Replies",
    pattern: /^roles\//,
    isOpen: true,
    titles: {
      completion_length: "Tokens in a reply",
      completion_length_max: "Tokens in the longest reply",
      truncated_share: "Replies cut off at the limit",
      turns: "Turns in an episode",
      invalid_share: "Invalid turns",
      tool_calls: "Tool calls in an episode",
      tool_failure_share: "Tool calls that failed",
      failed_episodes: "Failed episodes",
      unscored_rows: "Unscored turns",
    },
  },
  {
    name: "Learning",
    isOpen: true,
    titles: {
      entropy: "Entropy",
      kl: "KL to the reference",
      grad_norm: "Gradient norm",
      no_signal_share: "Groups with nothing to learn from",
      trained_share: "Turns trained on",
      clipped_share: "Tokens clipped",
      lr: "Learning rate",
    },
  },
  {
    name: "More about the tests",
    pattern: /^eval_/,
    titles: { eval_count: "Tasks tested", eval_majority: "Majority vote" },
  },
  {
    name: "Time",
    pattern: /^share_of_seconds\//,
    titles: {
      seconds: "Seconds in a step",
      rollout_seconds: "Seconds to sample and score",
      sampling_seconds: "Seconds of sampling",
      waiting_seconds: "Seconds of waiting",
      update_seconds: "Seconds to update",
      sampling_passes: "Passes of the sampler",
    },
  },
  {
    name: "Other metrics",
    pattern: /^/,
    titles: {
      loss: "RL loss, which says nothing of progress",
      advantage_mean: "Mean advantage",
      advantage_std: "Spread of the advantages",
      completion_tokens: "Tokens in a step",
      logprob_gap: "Largest gap between sampler and trainer",
      logprob_gap_mean: "Mean gap between sampler and trainer",
      expert_imbalance: "Load of the busiest expert, in averages",
    },
  },
];
const CONSTANT = { name: "Metrics that never changed" };

const USERS_OWN = /^(eval_)?(rewards|logged)\//;
const SHARE = /(_share|accuracy|majority|sign_disagreement)$|^share_of_seconds\/|pass_at\//;
/** The ends of an interval are drawn with their accuracy. */
const INTERVAL_END = /accuracy_interval\/[01]$/;

const columnsOf = (tableName) => distinct(page.runs.flatMap((run) => Object.keys(run[tableName].columns)));
const hasFigure = (run, figure) =>
  figure.training in run.training.columns || figure.test in run.tests.columns;

/** All but the `RESULTS`. A training metric shares its chart with the test's metric of the same name. */
function otherFigures() {
  const taken = new Set(RESULTS.flatMap((figure) => [figure.training, figure.test]));
  const training = columnsOf("training").filter((name) => !taken.has(name));
  const figures = training.map((name) =>
    describe(name, { training: name, test: taken.has(`eval_${name}`) ? null : `eval_${name}` }),
  );
  figures.forEach((figure) => taken.add(figure.test));
  const testsAlone = columnsOf("tests").filter((name) => !taken.has(name) && !INTERVAL_END.test(name));
  const all = [...figures, ...testsAlone.map((name) => describe(name, { training: null, test: name }))];
  return all.sort((a, b) => a.place - b.place);
}

function describe(name, columns) {
  const titled = TOPICS.find((topic) => Object.hasOwn(topic.titles, name));
  const topic = titled ?? TOPICS.find((topic) => topic.pattern?.test(name));
  const isOwn = USERS_OWN.test(name);
  const plain = name
    .replace(/^eval_(sets\/|by\/)?/, "")
    .replaceAll("_", " ")
    .replaceAll("/", " · ");
  return {
    ...columns,
    title: titled?.titles[name] ?? (isOwn ? name.replace(USERS_OWN, "") : capitalised(plain || name)),
    print: !isOwn && SHARE.test(name) ? percent : number,
    topic: !isOwn && isConstant(columns) ? CONSTANT : topic,
    place: titled ? Object.keys(titled.titles).indexOf(name) : Number.MAX_SAFE_INTEGER,
  };
}

function isConstant({ training, test }) {
  const columns = page.runs
    .flatMap((run) => [run.training.columns[training], run.tests.columns[test]])
    .filter(isKnown);
  const first = columns[0].find(isKnown);
  return (
    columns.some((column) => column.length > 1) &&
    columns.every((column) => column.every((value) => value === first || value === null))
  );
}
