// Read the data that run_data.py has compressed into the page.
"use strict";

function inflate(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate")));
}

/** Return the experiments, in which each run's curves and probes are lines: {x, y}. */
async function unpackExperiments() {
  const { axes, experiments } = await inflate("data").json();
  const values = new Float32Array(await inflate("values").arrayBuffer());

  function unpackLines(packed) {
    const lines = new Map();
    for (const [name, { x, start }] of Object.entries(packed)) {
      lines.set(name, { x: axes[x], y: values.subarray(start, start + axes[x].length) });
    }
    return lines;
  }

  for (const experiment of experiments) {
    for (const run of experiment.configurations.flatMap(({ runs }) => runs)) {
      for (const kind of ["curves", "control", "difference", "probes", "guard"]) run[kind] = unpackLines(run[kind]);
    }
  }
  return experiments;
}
