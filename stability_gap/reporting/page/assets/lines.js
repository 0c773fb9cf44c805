// Arithmetic on lines. A line is {x, y}, with x ascending.
"use strict";

function sharedSteps(lines) {
  const [first, ...others] = new Set(lines.map((line) => line.x));
  const otherSteps = others.map((steps) => new Set(steps));
  return first.filter((step) => otherSteps.every((steps) => steps.has(step)));
}

function valuesAt(line, steps) {
  if (line.x.length === steps.length) return line.y;
  const kept = new Set(steps);
  return line.y.filter((_, i) => kept.has(line.x[i]));
}

/**
 * Return the mean of `lines` with its standard `error`, which is NaN for a single line.
 * It has only the steps that all lines have, so that it does not jump where one is missing.
 */
function meanLine(lines) {
  const x = sharedSteps(lines);
  const rows = lines.map((line) => valuesAt(line, x));
  const n = rows.length;
  const y = x.map((_, i) => rows.reduce((sum, row) => sum + row[i], 0) / n);
  const error = y.map((mean, i) => {
    const squares = rows.reduce((sum, row) => sum + (row[i] - mean) ** 2, 0);
    return Math.sqrt(squares / (n - 1) / n);
  });
  return { x, y, error };
}

/** Return the part of a line that is drawn between two steps. It runs on to the edges. */
function clipLine(line, [first, last]) {
  if (line.x[0] > last || line.x.at(-1) < first) return { x: [], y: [], error: [] };
  const start = Math.max(line.x.findLastIndex((step) => step <= first), 0);
  const beyond = line.x.findIndex((step) => step >= last);
  const stop = beyond < 0 ? line.x.length : beyond + 1;
  const part = (values) => values && Array.from(values.slice(start, stop));
  return { x: part(line.x), y: part(line.y), error: part(line.error) };
}
