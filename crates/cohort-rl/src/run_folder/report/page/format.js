// How numbers, steps and times are written, and the little arithmetic that all parts share.

const percent = (share) => `${+(100 * share).toFixed(1)}%`;
const whole = (count) => Math.round(count).toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const signed = (value) => `${value > 0 ? "+" : ""}${number(value)}`;
const stepSpan = (from, to) => (from === to ? `step ${whole(to)}` : `steps ${whole(from)}–${whole(to)}`);
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function number(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return (+value.toPrecision(3)).toExponential();
  return size >= 1000 ? whole(value) : String(+value.toPrecision(size < 1 ? 3 : 4));
}

function duration(seconds) {
  if (seconds < 90) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 5400 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const lowest = (values) => values.reduce((least, value) => Math.min(least, value), Infinity);
const highest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const distinct = (values) => [...new Set(values)];
const isKnown = (value) => value != null;
