// Small helpers for the document. Strings always go in as text, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Return a configuration's name, which may wrap between the parts of its settings. */
function nameElement(name) {
  const parts = name.split(/(?<=[=_+]|\D\.)/);
  return element("span", { className: "name" }, ...parts.flatMap((part) => [part, element("wbr")]));
}

/** Fill a menu with `options`, each a {value, text}, and select the one that has `chosen`. */
function fillMenu(menu, options, chosen) {
  menu.replaceChildren(...options.map(({ value, text }) => new Option(text, value)));
  menu.value = chosen;
}

function download(fileName, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
