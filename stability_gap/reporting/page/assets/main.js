// Connect the controls, the charts and the tables to the state.
"use strict";

class Page {
  constructor(experiments) {
    this.experiments = experiments;
    this.state = null;
    this.tables = {};
    this.isPrinting = false;
    const onZoom = (range) => this.change({ view: range ? zoomView(...range) : WHOLE_RUN });
    this.charts = {
      curves: new Chart("curves", onZoom),
      guard: new Chart("guard", onZoom),
      rate: new Chart("rate", onZoom),
      probes: new Chart("probes", onZoom),
      tradeoff: new Chart("tradeoff"),
    };
    const titles = experiments.map(({ title }, index) => ({ value: index, text: title }));
    fillMenu(byId("experiment"), titles, 0);
    this.listen();
  }

  get experiment() {
    return this.experiments[this.state.experiment];
  }

  listen() {
    const onChoice = (id, act) => byId(id).addEventListener("change", () => act(byId(id).value));
    onChoice("experiment", (experiment) => this.show({ experiment }, true));
    onChoice("task", (task) => this.change({ task, view: viewForTask(this.experiment, this.state.view, task) }));
    for (const id of ["view", "seed", "control", "probe", "metric"]) {
      onChoice(id, (value) => this.change({ [id]: value }));
    }
    byId("all").addEventListener("click", () => {
      this.change({ ticked: this.tables.key.listedRows().flatMap((row) => row.about) });
    });
    byId("none").addEventListener("click", () => this.change({ ticked: [] }));

    // A link to the notes must not replace the state in the address.
    for (const link of document.querySelectorAll("a[href='#notes']")) {
      link.addEventListener("click", (event) => {
        event.preventDefault();
        byId("notes").scrollIntoView();
      });
    }
    addEventListener("hashchange", () => this.show(fromAddress(location.hash)));
    addEventListener("beforeprint", () => this.setPrinting(true));
    addEventListener("afterprint", () => this.setPrinting(false));
  }

  change(changes) {
    return this.show({ ...this.state, ...changes }, true);
  }

  /** A choice of the reader's gets its own place in the history, so that Back undoes it. */
  async show(wanted, isChoice = false) {
    document.body.dataset.state = "drawing";
    const previous = this.state;
    this.state = settle(this.experiments, wanted);
    const address = toAddress(this.state);
    if (isChoice && address !== location.hash) history.pushState(null, "", address);
    else history.replaceState(null, "", address);
    if (this.state.experiment !== previous?.experiment) this.showExperiment();
    for (const [id, options] of Object.entries(menuOptions(this.experiment, this.state))) {
      fillMenu(byId(id), options, this.state[id]);
    }
    this.showTicks();
    await this.drawCharts();
    document.body.dataset.state = "ready";
  }

  showExperiment() {
    const { tables, probes, rate, interventions, hasControls, scattered, score } = this.experiment;
    byId("experiment").value = this.state.experiment;
    for (const part of document.querySelectorAll("[data-experiment]")) {
      part.hidden = part.dataset.experiment !== this.state.experiment;
    }
    for (const part of document.querySelectorAll("[data-table]")) {
      part.hidden = !(part.dataset.table in tables);
    }
    byId("control").parentElement.hidden = !hasControls;
    byId("guard").hidden = interventions.length === 0;
    byId("rate").hidden = !rate;
    byId("probes").hidden = probes.length === 0;
    byId("against-final").hidden = scattered.length === 0;
    byId("better").textContent = score.sign > 0 ? "right" : "left";

    this.tables = {};
    const asKey = { firstCell: (row) => this.tickBox(row), showsAll: true };
    for (const [id, data] of Object.entries(tables)) {
      this.tables[id] = new DataTable(id, data, id === "key" ? asKey : {});
      this.tables[id].render();
    }
  }

  tickBox({ about: [index] }) {
    const { name, settings, style } = this.experiment.configurations[index];
    const box = element("input", { type: "checkbox", value: index, autocomplete: "off" });
    box.checked = this.state.ticked.includes(index);
    box.addEventListener("change", () => {
      const others = this.state.ticked.filter((other) => other !== index);
      this.change({ ticked: box.checked ? [...others, index] : others });
    });
    return element("label", { title: settings }, box, lineSample(style), nameElement(name));
  }

  showTicks() {
    const { configurations, baselines } = this.experiment;
    const { ticked } = this.state;
    for (const box of byId("key").querySelectorAll("[type=checkbox]")) {
      box.checked = ticked.includes(Number(box.value));
    }
    byId("drawn").textContent = `${ticked.length} of ${configurations.length} are ticked.`;
    const { differences } = this.tables;
    if (differences) {
      const compared = new Set([...ticked, ...baselines]);
      differences.isWanted = (row) => row.about.every((index) => compared.has(index));
      differences.render();
    }
  }

  drawCharts() {
    const { experiment, state, charts, isPrinting } = this;
    const shared = { experimentTitle: experiment.title, isPrinting };
    const steps = `steps ${stepsShown(experiment, state).join(" to ")}`;
    const overSteps = { ...shared, context: [steps, state.seed] };
    const drawings = [charts.curves.draw(curvesFigure(experiment, state), overSteps)];
    if (experiment.interventions.length) drawings.push(charts.guard.draw(guardFigure(experiment, state), overSteps));
    if (experiment.rate) drawings.push(charts.rate.draw(rateFigure(experiment, state), overSteps));
    if (state.probe) drawings.push(charts.probes.draw(probeFigure(experiment, state), overSteps));
    if (state.metric) {
      drawings.push(charts.tradeoff.draw(tradeoffFigure(experiment, state), { ...shared, context: [] }));
    }
    return Promise.all(drawings);
  }

  setPrinting(isPrinting) {
    this.isPrinting = isPrinting;
    for (const table of Object.values(this.tables)) {
      table.isPrinting = isPrinting;
      table.render();
    }
    for (const details of document.querySelectorAll("details")) details.open = isPrinting;
    this.drawCharts();
  }

  /** Draw again whenever the charts' column changes its width. */
  followWidth() {
    const column = byId("curves");
    let width = column.clientWidth;
    new ResizeObserver(() => {
      if (column.clientWidth === width) return;
      width = column.clientWidth;
      requestAnimationFrame(() => this.drawCharts());
    }).observe(column);
  }
}

async function start() {
  const page = new Page(await unpackExperiments());
  await page.show(fromAddress(location.hash));
  page.followWidth();
}

start().catch((error) => {
  byId("failure").textContent = `This page could not be drawn. It needs a browser from 2023 or later. (${error})`;
  byId("failure").hidden = false;
  throw error;
});
