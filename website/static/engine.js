"use strict";
const says = announcer();
const last = data.steps.length;
const slider = element("input", {
  type: "range", min: 1, max: last, ariaLabel: "Step", oninput: () => go(0),
});
const back = element("button", { onclick: () => go(-1) }, "Previous");
const next = element("button", { onclick: () => go(1) }, "Next");
const [requests, pages, tree] = ["requests", "pages", "tree"].map((className) =>
  element("div", { className }));
const totals = element("p", { className: "totals" });
const range = (length) => [...Array(length).keys()];
const within = (number) => Math.min(Math.max(Math.floor(number) || 1, 1), last);
const go = (by) => choose("step", within(Number(slider.value) + by));

function request({ name, state, ran, parts, table, length }) {
  const kinds = ["reused", "computed", "to-come", "reply"];
  const held = table.length ? `, with ${length} tokens in pages ${table.join(", ")}` : "";
  return element("p", { className: ran ? "ran" : "" },
    element("b", {}, `${name}: ${state}${held}`), element("br", {}),
    ...parts.map((text, part) => element("span", { className: kinds[part] }, text)));
}

function slot({ word = "", kind = "empty", mark = "" } = {}) {
  const visible = word.replaceAll(" ", "·").replaceAll("\n", "↵");
  return element("div", { className: `slot ${kind} ${mark}` },
    element("span", {}, visible), element("small", {}, mark));
}

function page(step, number) {
  const holders = step.holders[number];
  return element("div", { className: "page" },
    element("b", {}, `Page ${number}: ${holders ? holders.join(", ") : "free"}`),
    ...range(data.pageSize).map((at) => slot(step.slots[number * data.pageSize + at])));
}

function show(choices) {
  const number = (slider.value = within(choices.get("step")));
  const step = data.steps[number - 1];
  back.ariaDisabled = String(number === 1); // a disabled button would drop the keyboard's focus
  next.ariaDisabled = String(number === last);
  says.textContent = `Step ${number} of ${last}. ${step.events.join(" ")}`;
  requests.replaceChildren(...step.requests.map(request));
  pages.replaceChildren(...range(data.pages).map((at) => page(step, at)));
  const [running, empty] = [".running", ".empty"].map((kind) => pages.querySelectorAll(kind).length);
  totals.textContent = `${data.pages * data.pageSize} slots = ${step.stored} in the store (it has ` +
    `room for ${data.budget}) + ${running} in running requests only + ${empty} empty.`;
  tree.replaceChildren(...step.tree.map(([depth, text]) =>
    element("div", { style: `margin-left: ${depth * 1.2}em` }, `└ ${text.replaceAll("\n", "↵")}`)));
}

play.append(
  element("div", { className: "steering" }, element("p", { className: "controls" }, back, slider, next), says),
  element("h2", {}, "Pages, and who holds them"), totals,
  legend({ stored: "in the store", running: "in a running request only", empty: "empty" }),
  element("p", { className: "legend" }, "A label says what happened to a slot in this step. A · is a space."),
  pages,
  element("h2", {}, "Requests"),
  legend({ reused: "reused", computed: "computed", reply: "the reply", ran: "in this step" }), requests,
  element("h2", {}, "The tree in which the store finds a prefix"), tree);
const choose = shownFromTheAddress(show);
