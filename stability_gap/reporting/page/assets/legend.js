// The legend below a chart. It wraps and never scrolls, unlike Plotly's, so it hides no entry.
"use strict";

// The dashes and markers of reporting/styles.py, as SVG.
const DASH_ARRAYS = { solid: "none", dash: "9 5", dot: "2 3", dashdot: "8 3 2 3" };
const MARKER_PATHS = {
  circle: "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
  square: "M-4-4H4V4H-4Z",
  diamond: "M0-5L5 0L0 5L-5 0Z",
  "triangle-up": "M0-5L5 4H-5Z",
  "triangle-down": "M0 5L5-4H-5Z",
  "triangle-left": "M-5 0L4-5V5Z",
  "triangle-right": "M5 0L-4-5V5Z",
  cross: "M-2-5H2V-2H5V2H2V5H-2V2H-5V-2H-2Z",
  x: "M0-2L3-5L5-3L2 0L5 3L3 5L0 2L-3 5L-5 3L-2 0L-5-3L-3-5Z",
  star: "M0-6L1.5-2H6L2.3 1L3.6 5L0 2.5L-3.6 5L-2.3 1L-6-2H-1.5Z",
  pentagon: "M0-5L5-1.5L3 4H-3L-5-1.5Z",
};

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function lineSample({ colour, dash, marker }) {
  const stroke = { stroke: colour, "stroke-width": 2, "stroke-dasharray": DASH_ARRAYS[dash] };
  return svgElement(
    "svg",
    { class: "sample", viewBox: "-20 -8 40 16", "aria-hidden": true },
    svgElement("path", { d: "M-20 0H20", ...stroke }),
    svgElement("path", { d: MARKER_PATHS[marker], fill: colour }),
  );
}

/** Return a list item that names a configuration, with a `remark` on what is drawn of it. */
function legendEntry({ configuration, remark }) {
  const text = element("div", {}, nameElement(configuration.name), element("small", {}, remark));
  return element("li", { title: configuration.settings }, lineSample(configuration.style), text);
}
