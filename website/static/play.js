// What the playgrounds share. Strings are only ever added as text, never as markup.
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

// The reader's choices are kept in the page's address, so that Back and a copied link restore them.
// `show` sets both the controls and the page from there. Returns the function that changes a choice.
function shownFromTheAddress(show) {
  const choices = () => new URLSearchParams(location.search);
  const update = () => show(choices());
  // After Back, a browser fills in controls by itself, just after `pageshow`.
  addEventListener("pageshow", () => setTimeout(update));
  addEventListener("popstate", update);
  update();
  return (name, value) => {
    const changed = choices();
    changed.set(name, value);
    history.replaceState(null, "", `?${changed}`);
    update();
  };
}

// The prompt as a row of buttons. `show` gets the words, and the edit if one has been chosen.
function editableWords(show) {
  const buttons = data.edits.map((_, place) => element("button", {
    onclick: () => choose("word", buttons[place].ariaPressed === "true" ? 0 : place + 1),
  }));
  const choose = shownFromTheAddress((choices) => {
    const place = Number(choices.get("word")) - 1;
    const edit = data.edits[place];
    const words = data.edits.map((each, at) => (at === place ? each.other : each.word));
    buttons.forEach((button, at) => {
      button.textContent = words[at];
      button.ariaPressed = String(at === place);
    });
    show(words, edit, buttons);
  });
  return element("p", { className: "words", role: "group", ariaLabel: "The text" }, ...buttons);
}
