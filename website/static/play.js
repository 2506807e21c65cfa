// What the three pages share. Strings are only ever added as text, never as markup.
"use strict";
const play = document.getElementById("play");
const data = JSON.parse(document.getElementById("play-data").textContent);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const count = (number) => number.toLocaleString("en");
const announcer = () => element("p", { role: "status", className: "says" });

function legend(meanings) {
  const items = Object.entries(meanings).map(([kind, meaning]) =>
    element("span", {}, element("i", { className: kind }), meaning));
  return element("p", { className: "legend" }, ...items);
}
