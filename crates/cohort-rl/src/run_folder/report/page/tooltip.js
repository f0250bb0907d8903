// What a chart says under the pointer: only what was logged at that step, or a test close by with its own step.

const TEST_REACH_PIXELS = 10;

function showTooltip(plot, tooltip, figure, layers) {
  const { left } = plot.cursor;
  tooltip.hidden = !(left >= 0);
  if (tooltip.hidden) return;
  const step = Math.round(plot.posToVal(left, "x"));
  const distance = (point) => Math.abs(plot.valToPos(point.step, "x") - left);
  const linesOf = (layer) => {
    const near = layer.tests.filter((point) => point.step === step || distance(point) <= TEST_REACH_PIXELS);
    const [nearest] = near.sort((a, b) => distance(a) - distance(b));
    return [trainingLine(layer, step, figure), nearest && testLine(layer, nearest, figure)];
  };
  const lines = layers.flatMap(linesOf).filter(Boolean);
  fill(
    tooltip,
    element("b", "step", `Step ${whole(step)}`),
    lines.length ? lines : element("div", "faint", "No value"),
  );
  const width = plot.over.clientWidth;
  const beside = left > width / 2 ? left - tooltip.offsetWidth - 12 : left + 12;
  tooltip.style.left = `${Math.max(-plot.over.offsetLeft, Math.min(beside, width - tooltip.offsetWidth))}px`;
}

function tooltipLine(layer, colour, label, value, detail) {
  const name = page.families.length > 1 ? `${layer.family.name}, ` : "";
  return element(
    "div",
    "line",
    swatch(colour),
    `${name}${label}: `,
    element("b", "", value),
    detail && element("span", "faint", ` (${detail})`),
  );
}

function trainingLine(layer, step, figure) {
  const { runs, colour } = layer.family;
  const point = layer.curve.find((point) => point.step >= step);
  const from = point && firstStepOfPoint(point.step, runs[0]);
  if (!isKnown(point?.logged) || step < from) return null;
  const details = [
    from < point.step && `mean of ${stepSpan(from, point.step)}`,
    runs.length > 1 &&
      (point.seeds < runs.length ? `${point.seeds} of ${runs.length} seeds` : `mean of ${runs.length} seeds`),
    layer.isSmoothed && `smoothed ${figure.print(point.value)}`,
    point.seeds > 1 && `from ${figure.print(point.low)} to ${figure.print(point.high)}`,
  ];
  return tooltipLine(
    layer,
    colour,
    "training",
    figure.print(point.logged),
    details.filter(Boolean).join(", "),
  );
}

function testLine(layer, point, figure) {
  return tooltipLine(
    layer,
    layer.testColour,
    `test at step ${whole(point.step)}`,
    figure.print(point.value),
    certainty(point, figure),
  );
}
