"use strict";
const byId = (id) => document.getElementById(id);
const { steps: packedSteps, scores } = JSON.parse(byId("data").textContent);
const unpack = (text, Kind) => new Kind(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
const steps = packedSteps.map((text) => unpack(text, Float64Array));
const choices = [...byId("choices").children];
// The charts show one score at a time, so that unlike scores never share an axis.
const score = () => scores[byId("score").value];
const boxes = () => [...choices[byId("score").value].querySelectorAll("input")];
const runs = () => score().configurations.flatMap((configuration) => configuration.runs);
const OPTIONS = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
  toImageButtonOptions: { format: "svg" },
};

// Plotly reads tags in its labels.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const chosen = () => boxes().flatMap((box, index) => (box.checked ? [score().configurations[index]] : []));
const line = (packed) => ({ x: steps[packed.x], y: unpack(packed.y, Float32Array) });

function layout(x, y) {
  const axis = (text) => ({ title: { text }, zeroline: false, automargin: true });
  const hoverlabel = { namelength: -1 };
  return { xaxis: axis(x), yaxis: axis(y), margin: { t: 30, r: 10 }, showlegend: false, hoverlabel };
}

// Over the steps that every line has, so that the mean does not jump where one is missing.
function mean(lines) {
  const sums = new Map();
  for (const { x, y } of lines) {
    x.forEach((step, i) => {
      const [sum, count] = sums.get(step) ?? [0, 0];
      sums.set(step, [sum + y[i], count + 1]);
    });
  }
  const shared = [...sums].filter(([, [, count]]) => count === lines.length);
  return { x: shared.map(([step]) => step), y: shared.map(([, [sum, count]]) => sum / count) };
}

function traces(configuration, pick) {
  const seed = byId("seed").value;
  const having = configuration.runs.filter((run) => pick(run)?.y);
  const trace = (points, name, width) => ({
    ...points,
    name: asText(`${configuration.label}, ${name}`),
    mode: points.x.length < 30 ? "lines+markers" : "lines",
    line: { color: configuration.colour, width },
  });
  if (seed === "mean") {
    const lines = having.filter((run) => !run.diverged).map((run) => line(pick(run)));
    return lines.length ? [trace(mean(lines), `mean of ${lines.length}`, 1.5)] : [];
  }
  return having
    .filter((run) => seed === "each" || seed === `seed ${run.seed}`)
    .map((run) => trace(line(pick(run)), `seed ${run.seed}`, seed === "each" ? 0.7 : 1.3));
}

// The steps around a switch, and the range of the values there.
function zoomed(frame, drawn) {
  if (!byId("zoom").value) return frame;
  const [start, width] = byId("zoom").value.split(",").map(Number);
  const range = [start - width / 5, start + width];
  let [low, high] = [Infinity, -Infinity];
  for (const { x, y } of drawn) {
    x.forEach((step, i) => {
      if (step >= range[0] && step <= range[1] && Number.isFinite(y[i])) {
        [low, high] = [Math.min(low, y[i]), Math.max(high, y[i])];
      }
    });
  }
  const pad = (high - low) / 20 || 0.5;
  frame.xaxis.range = range;
  if (low <= high) frame.yaxis.range = [low - pad, high + pad];
  return frame;
}

function drawOverSteps(id, title, pick) {
  const drawn = chosen().flatMap((configuration) => traces(configuration, pick));
  const switches = new Set(chosen().flatMap((configuration) => configuration.switches));
  const dashed = { color: "#777", width: 1, dash: "dash" };
  const shapes = [...switches].map((x) => (
    { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: dashed }
  ));
  const uirevision = `${byId("score").value} ${byId("zoom").value}`;
  const frame = { ...layout("Updates", asText(title)), shapes, uirevision };
  return Plotly.react(id, drawn, zoomed(frame, drawn), OPTIONS);
}

// A path runs to another step in each run, so the menu offers it by its start.
const probeName = (name) => name.replace(/(: step \d+) to .*/, "$1 on");

function drawProbe() {
  const name = byId("probe").value;
  const pick = (run) => Object.entries(run.probes).find(([key]) => probeName(key) === name)?.[1];
  const axis = runs().map(pick).find(Boolean).axis;
  if (!axis) return drawOverSteps("probes", name, pick);
  const drawn = chosen().flatMap((configuration) => traces(configuration, pick));
  return Plotly.react("probes", drawn, layout(axis, asText(name)), OPTIONS);
}

function drawTradeoff() {
  const bars = ([middle, , high]) => ({ type: "data", array: [high === null ? 0 : high - middle] });
  const metric = byId("gap").value;
  const drawn = chosen().flatMap(({ label, colour, ACC, [metric]: gap, runs: own }) => {
    const good = own.filter((run) => !run.diverged);
    const shared = { name: asText(label), mode: "markers" };
    return [
      {
        ...shared,
        x: good.map((run) => run.ACC),
        y: good.map((run) => run[metric]),
        text: good.map((run) => asText(`seed ${run.seed}`)),
        marker: { color: colour, size: 5, opacity: 0.4 },
      },
      {
        ...shared,
        x: [ACC[0]],
        y: [gap[0]],
        error_x: bars(ACC),
        error_y: bars(gap),
        marker: { color: colour, size: 11 },
      },
    ];
  });
  const { final, gapUnit } = score();
  const frame = { ...layout(asText(final), asText(gapUnit ? `${metric} (${gapUnit})` : metric)), showlegend: true };
  byId("unplaced").hidden = runs().some((run) => run.ACC !== null && run[metric] !== null);
  drawn.forEach((trace, i) => Object.assign(trace, { legendgroup: i >> 1, showlegend: i % 2 === 1 }));
  return Plotly.react("tradeoff", drawn, frame, OPTIONS);
}

async function draw() {
  document.body.dataset.state = "drawing";
  const task = Number(byId("task").value);
  await drawOverSteps("curves", `Task ${task + 1} ${score().label}`, (run) => run.tasks[task]);
  if (!byId("probed").hidden) await drawProbe();
  await drawTradeoff();
  document.body.dataset.state = "ready";
}

// Numbers by size, and undefined ones last in both directions.
function sortBy(heading) {
  const up = heading.getAttribute("aria-sort") !== "ascending";
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", up ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const collator = new Intl.Collator("en", { numeric: true });
  const entries = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    const text = cell.dataset.key ?? cell.textContent;
    return { row, text, number: text === "" ? NaN : Number(text) };
  });
  const order = (a, b) => {
    if (Number.isNaN(a.number) !== Number.isNaN(b.number)) return Number.isNaN(a.number) ? 1 : -1;
    return Number.isNaN(a.number) ? collator.compare(a.text, b.text) : a.number - b.number;
  };
  entries.sort((a, b) => (a.text === "") - (b.text === "") || (up ? order(a, b) : order(b, a)));
  for (const { row } of entries) body.append(row);
}

function offer(id, options) {
  byId(id).replaceChildren(...options.map(([text, value]) => new Option(text, value)));
}

// Fill the menus with what the runs of the chosen score have.
function offerChoices() {
  const { configurations, higherIsBetter } = score();
  const sorted = (values) => [...new Set(values)].sort((a, b) => a - b);
  const tasks = sorted(runs().flatMap((run) => run.tasks.flatMap((packed, task) => (packed.y ? [task] : []))));
  const seeds = sorted(runs().map((run) => run.seed));
  const switches = sorted(configurations.flatMap((c) => c.switches));
  const firstLength = switches.find((x) => x > 0) ?? Math.min(...configurations.map((c) => c.end));
  const probes = [...new Set(runs().flatMap((run) => Object.keys(run.probes).map(probeName)))];
  byId("probed").hidden = !probes.length;
  byId("better").textContent = higherIsBetter ? "right" : "left";
  choices.forEach((list, index) => { list.hidden = scores[index] !== score(); });
  boxes().forEach((box, index) => { box.nextSibling.style.background = configurations[index].colour; });
  offer("probe", probes.map((name) => [name, name]));
  offer("task", tasks.map((task) => [task + 1, task]));
  offer("seed", [["mean", "mean"], ["each", "each"], ...seeds.map((seed) => [seed, `seed ${seed}`])]);
  offer("zoom", [["whole run", ""], ...switches.map((x) => [`switch at ${x}`, [x, firstLength / 2]])]);
}

offer("score", scores.map(({ title }, index) => [title, index]));
offer("gap", [["depth", "depth"], ["GD", "GD"]]);
offerChoices();
byId("score").addEventListener("change", offerChoices);
for (const control of document.querySelectorAll("select, #choices input")) {
  control.addEventListener("change", draw);
}
for (const id of ["all", "none"]) {
  byId(id).addEventListener("click", () => {
    for (const box of boxes()) box.checked = id === "all";
    draw();
  });
}
for (const heading of document.querySelectorAll("th")) {
  const first = heading.closest("table").tBodies[0].rows[0]?.cells[heading.cellIndex];
  heading.classList.toggle("number", first?.dataset.key !== undefined);
  heading.addEventListener("click", () => sortBy(heading));
}
draw();
