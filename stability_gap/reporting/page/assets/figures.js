// Describe the figure that a state asks for. chart.js draws and saves it. A figure has:
//   title, subtitle   what it shows
//   traces, layout    for Plotly
//   entries           for the legend, each a {configuration, remark}
//   printSize         if it differs from the usual one
//   whyEmpty          what is said in its place if it has no traces
"use strict";

const MARKERS_PER_LINE = 7;
const SPARSE_POINTS = 30; // Up to so many, each evaluation has a marker.
const STRIP = { height: 140 }; // The printed size of a figure that only accompanies the curves.

/** Escape text for Plotly, which reads tags in its labels. */
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

const tickedOf = (experiment, state) => state.ticked.map((i) => experiment.configurations[i]);

const chosenRuns = ({ runs }, seed) => runs.filter((run) => ["mean", "each", `seed ${run.seed}`].includes(seed));

function axis(title, options) {
  return { title: { text: asText(title), standoff: 6 }, zeroline: false, ...options };
}

/** Name the seeds of some runs, as in "seed 3", "seeds 0–9" or "seeds 0, 4, 5". */
function seedNames(runs) {
  const seeds = runs.map((run) => run.seed);
  if (seeds.length === 1) return `seed ${seeds[0]}`;
  const areConsecutive = seeds.every((seed, i) => Number(seed) === Number(seeds[0]) + i);
  return `seeds ${areConsecutive ? `${seeds[0]}–${seeds.at(-1)}` : seeds.join(", ")}`;
}

function lineTrace({ name, style }, runs, points) {
  const maxdisplayed = points.x.length > SPARSE_POINTS ? MARKERS_PER_LINE : 0;
  return {
    ...points,
    name: asText(`${name} (${seedNames(runs)})`),
    mode: "lines+markers",
    line: { color: style.colour, dash: style.dash, width: 1.8 },
    marker: { color: style.colour, symbol: style.marker, size: 7, maxdisplayed },
  };
}

function bandTrace({ style }, { x, y, error }) {
  const upper = y.map((mean, i) => mean + error[i]);
  const lower = y.map((mean, i) => mean - error[i]);
  return {
    x: [...x, ...x.toReversed()],
    y: [...upper, ...lower.toReversed()],
    mode: "none",
    fill: "toself",
    fillcolor: style.colour,
    opacity: 0.18,
    hoverinfo: "skip",
    showlegend: false,
  };
}

/** Return one trace with a gap between the seeds, as a trace per run makes Plotly slow. */
function eachSeedTrace(configuration, runs, lines) {
  const trace = lineTrace(configuration, runs, {
    x: lines.flatMap((line) => [...line.x, null]),
    y: lines.flatMap((line) => [...line.y, null]),
    text: lines.flatMap((line, i) => Array(line.x.length + 1).fill(asText(`seed ${runs[i].seed}`))),
  });
  trace.line.width = 0.8;
  return trace;
}

/**
 * Return the traces of one configuration and the runs in them, or else why it is `missing`.
 * `source` has `lineOf(run)`, the `name` of what that returns, and the `range` to show.
 */
function drawConfiguration(configuration, seed, { lineOf, name, range }) {
  const chosen = chosenRuns(configuration, seed);
  if (!chosen.length) return { missing: `no run with ${seed}` };
  const counted = chosen.filter((run) => seed !== "mean" || !run.diverged);
  if (!counted.length) return { missing: "only diverged runs, which a mean leaves out" };
  const runs = counted.filter(lineOf);
  if (!runs.length) return { missing: `no values of ${name}` };

  const wholeLines = seed === "mean" ? [meanLine(runs.map(lineOf))] : runs.map(lineOf);
  if (!wholeLines[0].x.length) return { missing: "no step that all seeds have, and so no mean" };
  const lines = wholeLines.map((line) => clipLine(line, range));
  if (!lines.some((line) => line.x.length)) return { missing: `no values of ${name} at these steps` };
  if (lines.length > 1) return { runs, line: eachSeedTrace(configuration, runs, lines) };

  const [{ x, y }] = lines;
  const hasBand = seed === "mean" && runs.length > 1 && !configuration.hasCopies;
  const band = hasBand ? bandTrace(configuration, lines[0]) : null;
  return { runs, line: lineTrace(configuration, runs, { x, y }), band };
}

/** Return the parts that the figures of the curves and of a probe share. */
function linesFigure(experiment, state, source) {
  const drawings = tickedOf(experiment, state).map((configuration) => ({
    configuration,
    ...drawConfiguration(configuration, state.seed, source),
  }));
  const bands = drawings.map(({ band }) => band).filter(Boolean);
  const lines = drawings.map(({ line }) => line).filter(Boolean);
  const reasons = [...new Set(drawings.map(({ missing }) => missing))].join("; ");
  const subtitles = {
    mean: bands.length ? "Mean over seeds, with a band of ± one standard error" : "Mean over seeds",
    each: "One line per seed",
  };
  return {
    subtitle: subtitles[state.seed] ?? `Only ${state.seed}`,
    traces: [...bands, ...lines],
    entries: drawings.map(({ configuration, runs, missing }) => ({
      configuration,
      remark: missing ?? source.remark(configuration, runs),
    })),
    whyEmpty: drawings.length
      ? `Nothing to draw: the ticked configurations have ${reasons}.`
      : "Nothing to draw: no configuration is ticked.",
  };
}

function stepsShown(experiment, state) {
  const gap = experiment.gaps.find(({ id }) => id === state.view);
  const end = Math.max(...experiment.configurations.map(({ bounds }) => bounds.at(-1)));
  return gap?.range ?? zoomRange(state.view) ?? [0, end];
}

/** Return a layout over the steps. Its y axis fits whatever is shown, and cannot be dragged. */
function stepsLayout(experiment, state, yTitle) {
  const switches = new Set(tickedOf(experiment, state).flatMap(({ bounds }) => bounds.slice(1, -1)));
  const line = { color: "#888", width: 1 };
  return {
    // Plotly writes into the range that it is given.
    xaxis: axis("Training step", { range: [...stepsShown(experiment, state)] }),
    yaxis: axis(yTitle, { fixedrange: true }),
    shapes: [...switches].map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line })),
  };
}

/** Return a thin line without markers for the control of each ticked configuration that has one. */
function controlTraces(experiment, state, source) {
  const { traces } = linesFigure(experiment, state, { ...source, lineOf: (run) => run.control.get(state.task) });
  return traces
    .filter(({ name }) => name)
    .map(({ name, line, ...trace }) => ({ ...trace, name: `control of ${name}`, mode: "lines", line: { ...line, width: 1 } }));
}

function curvesFigure(experiment, state) {
  const gap = experiment.gaps.find(({ id }) => id === state.view);
  const { title, words } = experiment.taskNames[state.task || 1];
  const isDifference = state.control === "subtracted";

  function remark(configuration, runs) {
    const verdicts = state.seed.startsWith("seed") ? runs[0].verdicts : configuration.verdicts;
    const view = gap ? gap.id : `own-${state.task}`;
    const paired = state.control !== "hidden" && verdicts[`paired-${view}`];
    return [paired || verdicts[view] || seedNames(runs), ...configuration.faults].join("; ");
  }

  const source = {
    name: isDifference ? `${words} in a control` : words,
    lineOf: (run) => (isDifference ? run.difference : run.curves).get(state.task),
    range: stepsShown(experiment, state),
    remark,
  };
  const { name, label, unit } = experiment.score;
  const subject = `${title} ${name}${isDifference ? " less the control's" : ""}`;
  const figure = linesFigure(experiment, state, source);
  const controls = state.control === "beside" ? controlTraces(experiment, state, source) : [];
  return {
    ...figure,
    title: gap ? `${subject} as ${experiment.taskNames[gap.during].words} starts to train` : subject,
    subtitle: figure.subtitle + (controls.length ? "; thin lines without markers are the controls" : ""),
    traces: [...controls, ...figure.traces],
    layout: stepsLayout(experiment, state, isDifference ? subject + (unit && ` (${unit})`) : `${title} ${label}`),
  };
}

/** Return a tick for each intervention. Each kind has a row, which the configurations share out. */
function guardFigure(experiment, state) {
  const kinds = experiment.interventions;
  const guarded = tickedOf(experiment, state)
    .map((configuration) => ({ configuration, runs: chosenRuns(configuration, state.seed).filter((run) => run.guardText) }))
    .filter(({ runs }) => runs.length);
  const traces = guarded.map(({ configuration: { name, style }, runs }, place) => {
    const shift = 0.8 * ((place + 0.5) / guarded.length - 0.5);
    const ticks = runs.flatMap((run) => kinds.flatMap((kind, row) => (run.guard.get(kind)?.x ?? []).map((x) => [x, row + shift])));
    return {
      x: ticks.map(([x]) => x),
      y: ticks.map(([, y]) => y),
      name: asText(`${name} (${seedNames(runs)})`),
      mode: "markers",
      hoverinfo: "x+name",
      marker: { color: style.colour, symbol: "line-ns-open", size: 14 / guarded.length, opacity: Math.max(1 / runs.length, 0.3) },
    };
  });
  const layout = stepsLayout(experiment, state, "");
  Object.assign(layout.yaxis, { tickvals: [...kinds.keys()], ticktext: kinds, range: [-0.5, kinds.length - 0.5] });
  return {
    title: "The guard's interventions",
    subtitle: "A tick per update, darker where several seeds have one",
    traces,
    layout,
    entries: guarded.map(({ configuration, runs }) => ({ configuration, remark: runs.length > 1 ? seedNames(runs) : runs[0].guardText })),
    whyEmpty: "Nothing to draw: no ticked configuration has a guard.",
    printSize: STRIP,
  };
}

function rateFigure(experiment, state) {
  const source = {
    name: "a changing rate",
    lineOf: (run) => run.probes.get(experiment.rate),
    range: stepsShown(experiment, state),
    remark: () => "",
  };
  const layout = stepsLayout(experiment, state, "");
  layout.yaxis.rangemode = "tozero";
  layout.yaxis.exponentformat = "e";
  const subtitle = "A constant rate is not drawn";
  return { ...linesFigure(experiment, state, source), title: experiment.rate, subtitle, entries: [], layout, printSize: STRIP };
}

function probeFigure(experiment, state) {
  const probe = experiment.probes.find(({ name }) => name === state.probe);
  const source = {
    name: "this probe",
    lineOf: (run) => run.probes.get(probe.name),
    range: probe.axis ? [-Infinity, Infinity] : stepsShown(experiment, state),
    remark: (_, runs) => seedNames(runs),
  };
  const fixedrange = true;
  const layout = probe.axis
    ? { xaxis: axis(probe.axis, { fixedrange }), yaxis: axis(probe.name, { fixedrange }) }
    : stepsLayout(experiment, state, probe.name);
  return { ...linesFigure(experiment, state, source), title: probe.name, layout };
}

function errorBars({ mean, low, high }) {
  const ends = { array: [(high ?? mean) - mean], arrayminus: [mean - (low ?? mean)] };
  return { type: "data", symmetric: false, ...ends, thickness: 1, width: 2 };
}

/** Return a small mark for each run, and a large one for their mean. */
function scatterTraces({ name, style, intervals }, runs, level, metric) {
  const marker = { color: style.colour, symbol: style.marker };
  const shared = { name: asText(`${name} (${seedNames(runs)})`), mode: "markers" };
  const single = {
    x: runs.map((run) => run.metrics[level]),
    y: runs.map((run) => run.metrics[metric]),
    text: runs.map((run) => asText(`seed ${run.seed}`)),
    marker: { ...marker, size: 5, opacity: 0.35 },
    showlegend: false,
  };
  const mean = {
    x: [intervals[level].mean],
    y: [intervals[metric].mean],
    error_x: errorBars(intervals[level]),
    error_y: errorBars(intervals[metric]),
    marker: { ...marker, size: 11 },
  };
  return [{ ...shared, ...single }, { ...shared, ...mean }];
}

function untickedTrace(configurations, level, metric) {
  return {
    x: configurations.map(({ intervals }) => intervals[level].mean),
    y: configurations.map(({ intervals }) => intervals[metric].mean),
    text: configurations.map(({ name }) => asText(name)),
    name: "other configurations",
    mode: "markers",
    marker: { color: "#999", symbol: "circle-open", size: 7 },
  };
}

function tradeoffFigure(experiment, state) {
  const { metric, name, unit } = experiment.scattered.find((m) => m.metric === state.metric);
  const { metric: level, scope } = experiment.level;
  const hasPlace = ({ intervals }) => intervals[level].n > 0 && intervals[metric].n > 0;
  const ticked = tickedOf(experiment, state);
  const others = experiment.configurations.filter((c) => !ticked.includes(c) && hasPlace(c));
  const traces = others.length ? [untickedTrace(others, level, metric)] : [];
  const entries = [];
  for (const configuration of ticked) {
    const runs = configuration.runs.filter((run) => !run.diverged);
    if (hasPlace(configuration)) traces.push(...scatterTraces(configuration, runs, level, metric));
    const remarks = hasPlace(configuration) ? [] : ["no value to draw"];
    entries.push({ configuration, remark: [...remarks, ...configuration.faults].join("; ") });
  }
  const grey = others.length ? "; grey rings are the other configurations" : "";
  return {
    title: `The ${name.replace(/^the /, "")} against the final ${experiment.score.name} ${scope}`,
    subtitle: `Means with 95% intervals; small marks are single runs${grey}`,
    traces,
    layout: {
      xaxis: axis(`Final ${experiment.score.label} ${scope}`),
      yaxis: axis(unit ? `${metric} (${unit})` : metric),
    },
    entries,
    whyEmpty: "Nothing to draw: no configuration has both values.",
  };
}
