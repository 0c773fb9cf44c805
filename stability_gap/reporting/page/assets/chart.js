// Draw a figure of figures.js with Plotly, and save it as a file that stands on its own.
"use strict";

const PRINT_SIZE = { width: 700, height: 340 }; // It fits upright paper too.
const SAVED = { width: 700, height: 420, perEntry: 20, perCharacter: 7, margins: 140 };

function fileName(...parts) {
  const words = parts.join(" ").toLowerCase().match(/[\p{L}\p{N}]+/gu);
  return `${words.join("-").slice(0, 120)}.svg`;
}

class Chart {
  /** `onZoom` makes the state hold the x axis. It gets the dragged steps, or null to zoom out. */
  constructor(id, onZoom = null) {
    this.root = byId(id);
    this.plot = this.root.querySelector(".plot");
    this.onZoom = onZoom;
    this.isListening = false;
    this.root.querySelector(".save").addEventListener("click", () => this.save());
  }

  /** `context` lists what the figure's title leaves out, for the name of a saved file. */
  async draw(figure, { experimentTitle, context, isPrinting }) {
    Object.assign(this, { figure, experimentTitle, context });
    const isEmpty = figure.traces.length === 0;
    const part = (selector) => this.root.querySelector(selector);
    part("figcaption").replaceChildren(element("strong", {}, `${figure.title}. `), `${figure.subtitle}.`);
    part(".entries").replaceChildren(...figure.entries.map(legendEntry));
    part(".empty").textContent = figure.whyEmpty;
    part(".empty").hidden = !isEmpty;
    part(".save").disabled = isEmpty;
    this.plot.hidden = isEmpty;
    if (isEmpty) return;

    const layout = {
      ...structuredClone(figure.layout),
      ...(isPrinting ? { ...PRINT_SIZE, ...figure.printSize } : { width: this.plot.clientWidth, height: this.plot.clientHeight }),
      margin: { l: 76, r: 16, t: 8, b: 42 }, // Fixed, so that the charts' x axes line up.
      showlegend: false,
      hoverlabel: { namelength: -1 },
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger scrolls.
    };
    await Plotly.react(this.plot, figure.traces, layout, {
      displayModeBar: false,
      showTips: false,
      showAxisDragHandles: false,
      doubleClickDelay: 500, // The usual one of a desktop. Plotly's is shorter.
      doubleClick: this.onZoom ? false : "autosize",
    });
    if (this.onZoom && !this.isListening) this.listen();
  }

  listen() {
    this.isListening = true;
    this.plot.on("plotly_doubleclick", () => this.onZoom(null));
    this.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) this.onZoom(this.plot.layout.xaxis.range);
    });
  }

  async save() {
    const { title, subtitle, traces, layout } = this.figure;
    const names = traces.filter((trace) => trace.showlegend !== false).map((trace) => trace.name);
    // The legend gets all the room that it needs, or else Plotly would cut it off.
    const legendWidth = 80 + SAVED.perCharacter * Math.max(...names.map((name) => name.length));
    const height = Math.max(SAVED.height, SAVED.margins + SAVED.perEntry * names.length);
    const fullTitle = this.experimentTitle ? `${title} (${this.experimentTitle})` : title;
    const savedLayout = {
      ...structuredClone(layout),
      title: { text: asText(fullTitle), subtitle: { text: asText(subtitle) }, x: 0, xref: "paper" },
      margin: { l: 70, r: legendWidth, t: 70, b: 50, autoexpand: false },
      showlegend: true,
      legend: { itemwidth: 45 },
    };
    for (const name of ["xaxis", "yaxis"]) {
      const { autorange, range } = this.plot.layout[name];
      if (!autorange) savedLayout[name].range = [...range]; // The reader has zoomed.
    }
    const image = await Plotly.toImage(
      { data: traces, layout: savedLayout },
      { format: "svg", imageDataOnly: true, width: SAVED.width + legendWidth, height },
    );
    download(fileName(this.experimentTitle, title, ...this.context), image, "image/svg+xml");
  }
}
