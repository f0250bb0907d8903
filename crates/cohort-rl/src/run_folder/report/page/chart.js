// Draws one chart: training as lines, and tests as single points, since nothing was measured between them.

const AXIS_COLOUR = "#8590a2";
const STEP_INCREMENTS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) =>
  [1, 2, 5].map((digit) => digit * 10 ** power),
);
/** With more lines than this, the logged values behind the smoothed ones would hide them. */
const MOST_FAINT_LINES = 2;

function layersOf(figure, window) {
  const families = page.families.filter((family) => !view.hiddenFamilies.has(family.index));
  return families.map((family) => ({
    family,
    curve: trainingCurve(family, figure.training, window),
    tests: testPoints(family.runs, figure.test),
    testColour: page.families.length === 1 ? PALETTE[1] : family.colour,
    isSmoothed: window > 1,
    showsLogged: window > 1 && family.runs.length === 1 && families.length <= MOST_FAINT_LINES,
  }));
}

function drawChart(holder, figure, layers) {
  const { from, to } = shownRange();
  const across = from < to ? [from, to] : [Math.max(0, from - 1), to + 1];
  const tables = [[across, [null, null]]];
  const series = [{}, {}];
  const bands = [];
  for (const { family, curve, showsLogged } of layers.filter((layer) => layer.curve.length)) {
    const steps = curve.map((point) => point.step);
    const add = (field, style) => {
      tables.push([steps, curve.map((point) => point[field])]);
      return series.push({ points: { show: false }, ...style }) - 1;
    };
    if (showsLogged) add("logged", { stroke: `${family.colour}28`, width: 1 });
    if (family.runs.length > 1) {
      const edge = { stroke: "transparent" };
      bands.push({ series: [add("high", edge), add("low", edge)], fill: `${family.colour}2c` });
    }
    add("value", { stroke: family.colour, width: 2 });
  }
  const axis = {
    stroke: AXIS_COLOUR,
    font: "11px system-ui, sans-serif",
    grid: { stroke: `${AXIS_COLOUR}24`, width: 1 },
    ticks: { show: false },
  };
  const tooltip = Object.assign(element("div", "tooltip"), { hidden: true });
  const plot = new uPlot(
    {
      width: holder.clientWidth,
      height: holder.clientHeight,
      padding: [14, 24, 0, 0],
      series,
      bands,
      legend: { show: false },
      scales: { x: { time: false, range: across }, y: { range: valueRange(layers, figure) } },
      axes: [
        { ...axis, size: 28, gap: 8, incrs: STEP_INCREMENTS, values: (_, ticks) => ticks.map(whole) },
        { ...axis, size: 60, gap: 13, space: 24, values: (_, ticks) => ticks.map(figure.print) },
      ],
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 6 } },
      hooks: {
        draw: [(plot) => drawMarks(plot, layers)],
        setCursor: [(plot) => showTooltip(plot, tooltip, figure, layers)],
        setSelect: [chooseDraggedRange],
      },
    },
    uPlot.join(tables),
    holder,
  );
  plot.over.append(tooltip);
  return plot;
}

function valueRange(layers, figure) {
  const range = shownRange();
  const valuesOf = ({ curve, tests, showsLogged }) =>
    [...curve, ...tests]
      .filter((point) => isShown(point.step, range))
      .flatMap((point) => [point.value, point.low, point.high, showsLogged ? point.logged : null]);
  const values = layers.flatMap(valuesOf).filter(isKnown);
  if (!values.length) return [0, 1];
  const least = lowest(values);
  const most = highest(values);
  const margin = (most - least || Math.abs(most) || 10) / 12;
  const top = figure.print === percent && most <= 1 ? Math.min(1, most + margin) : most + margin;
  return [least >= 0 ? Math.max(0, least - margin) : least - margin, top];
}

function chooseDraggedRange(plot) {
  const { left, width } = plot.select;
  const stepAt = (pixel) => Math.round(plot.posToVal(pixel, "x"));
  const range = { from: stepAt(left), to: stepAt(left + width) };
  // Drawing again destroys this plot, which is still handling the event.
  if (width > 0) setTimeout(() => chooseRange(range));
}

function drawMarks(plot, layers) {
  const { ctx, bbox } = plot;
  const range = shownRange();
  const scale = devicePixelRatio;
  const x = (step) => plot.valToPos(step, "x", true);
  const y = (value) => plot.valToPos(value, "y", true);
  const line = (...corners) => {
    ctx.beginPath();
    corners.forEach((corner) => ctx.lineTo(...corner));
    ctx.stroke();
  };
  const dot = (left, top, radius) => {
    ctx.beginPath();
    ctx.arc(left, top, radius * scale, 0, 2 * Math.PI);
    ctx.fill();
  };
  const testedSteps = layers.map((layer) => new Set(layer.tests.map((point) => point.step)));
  ctx.save();
  ctx.lineWidth = 1.5 * scale;
  ctx.strokeStyle = AXIS_COLOUR;
  ctx.setLineDash([3 * scale, 4 * scale]);
  warmStartEnds().forEach((step) => line([x(step), bbox.top], [x(step), bbox.top + bbox.height]));
  ctx.setLineDash([]);
  layers.forEach(({ family, curve, tests, testColour }, place) => {
    ctx.fillStyle = family.colour;
    // A value with no neighbour would have no line.
    const isAlone = (point, index) =>
      isKnown(point.value) && !isKnown(curve[index - 1]?.value) && !isKnown(curve[index + 1]?.value);
    curve
      .filter(isAlone)
      .filter((point) => isShown(point.step, range))
      .forEach((point) => dot(x(point.step), y(point.value), 2));
    ctx.fillStyle = ctx.strokeStyle = testColour;
    const shown = tests.filter((point) => isShown(point.step, range));
    const isCrowded = shown.length > 40;
    for (const { step, value, low, high } of shown) {
      // Tests of the same step stand side by side.
      const peers = testedSteps.filter((steps) => steps.has(step));
      const left =
        x(step) +
        (peers.indexOf(testedSteps[place]) - (peers.length - 1) / 2) * Math.min(7, 18 / peers.length) * scale;
      ctx.globalAlpha = isCrowded ? 0.3 : 1;
      if (isKnown(low)) line([left, y(low)], [left, y(high)]);
      ctx.globalAlpha = 1;
      dot(left, y(value), isCrowded ? 2 : 4);
    }
  });
  ctx.restore();
}

function warmStartEnds() {
  return distinct(page.runs.map((run) => run.end_of_warm_start)).filter(
    (step) => isKnown(step) && isShown(step, shownRange()),
  );
}
