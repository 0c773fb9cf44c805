// A table that can be sorted, filtered and copied. table_data.py makes its data.
"use strict";

const FIRST_ROWS = 50; // More are put into the document only on request, which keeps it quick.
const MOST_FLAT_COLUMNS = 9; // With more, errors and intervals go below their means.

const NUMBER = /(?:(?<![\w.])-)?(?<![\d.])\d*\.?\d+(?:e[-+]?\d+)?/g;

/** Return whether a row's text has a word. A number is matched whole: 0.1 is not in 0.15 or 10.1. */
function hasWord(text, word) {
  const marked = (words) => words.replace(NUMBER, (number) => `\0${Number(number)}\0`);
  return marked(text).includes(marked(word));
}

/** Set a number's error or interval apart from it. */
function numberParts(text) {
  const at = text.search(/ [±[(]/);
  return at < 0 ? [text] : [text.slice(0, at), element("small", {}, text.slice(at))];
}

class DataTable {
  /** `firstCell(row)` returns the content of the pinned column. */
  constructor(id, data, { firstCell = (row) => nameElement(row.cells[0]), showsAll = false } = {}) {
    Object.assign(this, { id, data, firstCell, showsAll });
    this.root = byId(id);
    this.root.replaceChildren(byId("table-template").content.cloneNode(true));
    this.order = null; // {column, sign}
    this.isPrinting = false;
    this.isWanted = () => true;

    this.part("table").style.setProperty("--columns", data.columns.length + 1);
    this.part("table").classList.toggle("wide", data.columns.length > MOST_FLAT_COLUMNS);
    this.part("thead tr").append(...data.columns.map((column, i) => this.heading(column, i)));
    this.explainColumns();
    this.part("input").addEventListener("input", () => this.render());
    this.part(".more").addEventListener("click", () => {
      this.showsAll = true;
      this.render();
    });
    for (const button of this.root.querySelectorAll("[data-copy]")) {
      button.addEventListener("click", () => this.copy(button.dataset.copy));
    }
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  heading({ short, name, detail, remark, isNumeric }, index) {
    const label = [element("span", {}, name), element("small", {}, detail)];
    const button = element("button", { type: "button" }, ...label);
    const cell = element("th", { scope: "col", title: remark, className: isNumeric ? "number" : "" }, button);
    cell.dataset.column = short;
    cell.addEventListener("click", () => this.sortBy(index));
    return cell;
  }

  explainColumns() {
    const explained = this.data.columns.filter(({ remark }) => remark);
    for (const [name, remark] of new Map(explained.map((column) => [column.name, column.remark]))) {
      this.part("dl").append(element("dt", {}, `${name}:`), element("dd", {}, remark));
    }
    this.part("details").hidden = explained.length === 0;
  }

  sortBy(column) {
    const sign = this.order?.column === column ? -this.order.sign : 1;
    this.order = { column, sign };
    for (const cell of this.root.querySelectorAll("th")) cell.removeAttribute("aria-sort");
    this.part("thead tr").cells[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    this.render();
  }

  /** Return the rows that pass the filters, in their order. Those without a value come last. */
  listedRows() {
    const words = this.part("input").value.toLowerCase().split(/\s+/);
    const rows = this.data.rows.filter(this.isWanted).filter((row) => {
      const text = row.cells.join(" ").toLowerCase();
      return words.every((word) => hasWord(text, word));
    });
    if (!this.order) return rows;
    const { column, sign } = this.order;
    const defined = rows.filter((row) => row.keys[column] !== null);
    defined.sort((a, b) => sign * (a.keys[column] - b.keys[column]));
    return [...defined, ...rows.filter((row) => row.keys[column] === null)];
  }

  render() {
    const rows = this.listedRows();
    const shown = this.showsAll || this.isPrinting ? rows : rows.slice(0, FIRST_ROWS);
    this.part("tbody").replaceChildren(...shown.map((row) => this.rowElement(row)));
    this.part(".more").hidden = shown.length === rows.length;
    this.part(".count").textContent = this.count(shown.length, rows.length);
    this.part(".copied").textContent = "";
  }

  count(shown, listed) {
    const total = this.data.rows.length;
    const sentences = [];
    if (listed < total) sentences.push(`${listed} of ${total} rows match.`);
    if (shown < listed) sentences.push(`The first ${shown} of ${listed} are shown.`);
    return sentences.join(" ");
  }

  rowElement(row) {
    const cells = row.cells.map((text, i) => {
      const { short, isNumeric } = this.data.columns[i];
      const cell = element("td", { className: isNumeric ? "number" : "" });
      if (i === 0) cell.append(this.firstCell(row));
      else cell.append(...(isNumeric ? numberParts(text) : [text]));
      if (short === "command" && text) cell.prepend(this.copyButton(text));
      cell.classList.toggle("best", row.bold.includes(i));
      return cell;
    });
    return element("tr", {}, ...cells);
  }

  copyButton(command) {
    const button = element("input", { type: "button", value: "Copy" });
    button.addEventListener("click", () => this.toClipboard(command, "the command", "command.txt"));
    return button;
  }

  /** Copy all listed rows as "csv" or "latex". */
  copy(format) {
    const { before, after } = this.data[format];
    const rows = this.listedRows();
    const text = [...before, ...rows.map((row) => row[format]), ...after].join("\n");
    this.toClipboard(text, `${rows.length} rows`, `${this.id}.${format === "csv" ? "csv" : "tex"}`);
  }

  async toClipboard(text, what, fileName) {
    try {
      await navigator.clipboard.writeText(text);
      this.part(".copied").textContent = `Copied ${what}.`;
    } catch {
      // A page that is served without HTTPS has no clipboard.
      download(fileName, text, "text/plain");
      this.part(".copied").textContent = "The clipboard is not available, so this is saved as a file.";
    }
  }
}
