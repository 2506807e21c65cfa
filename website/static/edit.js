"use strict";
const says = announcer();
const map = element("div", { className: "map", role: "img" });
const layers = data.edits[0].levels[0].length;

function show(words, edit) {
  const cell = (level) => level === "0"
    ? element("i", { className: "reused" })
    : element("i", { className: "computed", style: `opacity: ${0.3 + 0.075 * level}` });
  map.replaceChildren(
    element("div", {}, element("span", {}, "layer"), element("b", {}, "0"), element("b", {}, layers - 1)),
    ...words.map((word, at) => element("div", {},
      element("span", { className: data.edits[at] === edit ? "edited" : "" }, word),
      ...[...(edit ? edit.levels[at] : "0".repeat(layers))].map(cell))));
  says.textContent = map.ariaLabel = edit
    ? `“${edit.word}” is now “${edit.other}”. The engine reuses ${edit.reused} of the ${words.length} ` +
      "words, which are those before the edit. After an edit, keys and values change in every layer " +
      "but the first."
    : "Nothing is changed, so every key and value is as it was.";
}

play.append(
  editableWords(show), says, legend({ reused: "unchanged", computed: "changed (stronger is more)" }), map);
