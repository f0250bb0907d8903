// Short names and colours that tell runs apart.

const LONGEST_NAME = 24;
const PALETTE = ["#3b6fe0", "#e07b2a", "#12915a", "#b04fc9", "#d9483b", "#1a9db3", "#8a7a22", "#e05fa5"];
const GOLDEN_ANGLE = 137.5;

function colourOf(index) {
  if (index < PALETTE.length) return PALETTE[index];
  const probe = document.createElement("canvas").getContext("2d");
  // A canvas gives the colour back in hex, to which the charts add an opacity.
  probe.fillStyle = `hsl(${index * GOLDEN_ANGLE} 55% ${index % 2 ? 38 : 58}%)`;
  return probe.fillStyle;
}

/** The hyphen in `1e-5` parts nothing. */
const wordsOf = (name) => name.split(/(?<!\de)-|[_/, ]/).filter(Boolean);

function sharedWords(names) {
  return wordsOf(names[0]).filter((word) => names.every((name) => wordsOf(name).includes(word)));
}

/** Without the folders that all paths begin or end with. */
function ownParts(paths) {
  const parts = paths.map((path) => path.split("/").filter((part) => part && part !== "."));
  const share = (index) => parts.every((own) => own.length > 1 && own.at(index) === parts[0].at(index));
  while (share(0)) parts.forEach((own) => own.shift());
  while (share(-1)) parts.forEach((own) => own.pop());
  return parts.map((own) => own.join("/") || "this run");
}

function shortened(names) {
  const isLong = (name) => [...name].length > LONGEST_NAME;
  const shared = names.length > 1 && names.some(isLong) ? sharedWords(names) : [];
  const ownWords = (name) =>
    wordsOf(name)
      .filter((word) => !shared.includes(word))
      .join("-") || name;
  const ends = (letters) => [
    ...letters.slice(0, LONGEST_NAME / 2 - 1),
    "…",
    ...letters.slice(-LONGEST_NAME / 2),
  ];
  const short = (shared.length ? names.map(ownWords) : names).map((name) =>
    isLong(name) ? ends([...name]).join("") : name,
  );
  return short.map((name, index) =>
    short.indexOf(name) === short.lastIndexOf(name) ? name : `${name} #${index + 1}`,
  );
}
