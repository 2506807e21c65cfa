// Sphinx highlights the words that were searched for, but opens a result at the top of its page.
// This goes to the first paragraph that has the most of those words.
"use strict";
addEventListener("load", () => setTimeout(() => {
  if (location.hash || scrollY || document.getElementById("search-results")) return;
  const wordsIn = (block) =>
    new Set([...block.querySelectorAll(".highlighted")].map((word) => word.textContent.toLowerCase())).size;
  const blocks = [...document.querySelectorAll("article :is(h1, h2, h3, p, pre, dt):not(details *)")];
  const counts = blocks.map((block) => wordsIn(block) * (block.matches("pre") ? 0.9 : 1)); // prose first
  const most = Math.max(...counts);
  if (most) blocks[counts.indexOf(most)].scrollIntoView({ block: "center", behavior: "instant" });
}, 50));
