"use strict";
const says = announcer();

function show(words, edit, buttons) {
  const reused = edit ? edit.reused : words.length;
  buttons.forEach((button, at) => (button.className = at < reused ? "reused" : "computed"));
  says.textContent = edit
    ? `“${edit.word}” is now “${edit.other}”. The model can skip ${reused} of the ${words.length} ` +
      `tokens, and must read ${words.length - reused} again. What it works out for a token depends ` +
      "on all that came before, so the earlier the change, the more it costs."
    : `All ${words.length} tokens are in the cache.`;
}

play.append(editableWords(show), legend({ reused: "in the cache", computed: "read again" }), says);
