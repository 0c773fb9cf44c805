// What the reader has chosen. Menus, charts and the address are all made from this one state, so
// they cannot disagree. All of it is text, except `ticked`: the indices of the drawn configurations.
"use strict";

const WHOLE_RUN = "whole";

/** Return the view of a dragged zoom. The other views are WHOLE_RUN and the id of a gap. */
const zoomView = (first, last) => `steps_${Math.floor(first)}_${Math.ceil(last)}`;

/** Return the steps of a dragged zoom, or null for any other view. */
function zoomRange(view) {
  const match = /^steps_(-?\d+)_(-?\d+)$/.exec(view);
  const range = match && [Number(match[1]), Number(match[2])];
  return range && range[0] < range[1] ? range : null;
}

const gapsOf = (experiment, task) => experiment.gaps.filter((gap) => String(gap.task) === task);

/** Return the options of each menu. Those of "view" depend on the task, and on any zoom. */
function menuOptions(experiment, { task, view }) {
  const views = gapsOf(experiment, task).map((gap) => ({
    value: gap.id,
    text: `switch to ${experiment.taskNames[gap.during].words}, at step ${gap.switch}`,
  }));
  views.push({ value: WHOLE_RUN, text: "the whole run" });
  const zoom = zoomRange(view);
  if (zoom) views.push({ value: view, text: `steps ${zoom[0]} to ${zoom[1]}` });
  return {
    task: experiment.tasks.map((number) => ({ value: String(number), text: experiment.taskNames[number].option })),
    view: views,
    seed: [
      { value: "mean", text: "mean" },
      { value: "each", text: "each" },
      ...experiment.seeds.map((seed) => ({ value: `seed ${seed}`, text: `seed ${seed}` })),
    ],
    control: (experiment.hasControls ? ["beside", "subtracted", "hidden"] : []).map((text) => ({ value: text, text })),
    probe: experiment.probes.map(({ name }) => ({ value: name, text: name })),
    metric: experiment.scattered.map(({ metric, name }) => ({ value: metric, text: `${metric}: ${name}` })),
  };
}

/** Return the state nearest to `wanted` that the menus offer. By default it shows the first gap. */
function settle(experiments, wanted) {
  const index = experiments.findIndex((_, i) => String(i) === wanted.experiment);
  const experiment = experiments[Math.max(index, 0)];
  const state = { ...wanted, experiment: String(Math.max(index, 0)) };

  if (!experiment.tasks.map(String).includes(state.task)) {
    state.task = String(experiment.gaps[0]?.task ?? experiment.tasks[0] ?? "");
  }
  for (const [name, options] of Object.entries(menuOptions(experiment, state))) {
    if (!options.some(({ value }) => value === state[name])) state[name] = options[0]?.value ?? "";
  }
  const ticked = wanted.ticked ?? experiment.opening;
  state.ticked = [...experiment.configurations.keys()].filter((i) => ticked.includes(i));
  return state;
}

/** Return the view to keep when the task changes: the same switch or steps, if the task has them. */
function viewForTask(experiment, view, task) {
  const shownGap = experiment.gaps.find((gap) => gap.id === view);
  if (shownGap) return gapsOf(experiment, task).find((gap) => gap.switch === shownGap.switch)?.id;
  const zoom = zoomRange(view);
  const hasBegun = experiment.configurations.some(({ bounds }) => bounds[task - 1] < zoom?.[1]);
  return zoom && !hasBegun ? undefined : view;
}

function toAddress(state) {
  return `#${new URLSearchParams({ ...state, ticked: state.ticked.join("-") })}`;
}

function fromAddress(hash) {
  const { ticked, ...wanted } = Object.fromEntries(new URLSearchParams(hash.slice(1)));
  if (ticked !== undefined) wanted.ticked = ticked.split("-").filter(Boolean).map(Number);
  return wanted;
}
