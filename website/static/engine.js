"use strict";
const says = announcer();
const last = data.steps.length - 1;
const slider = element("input", {
  type: "range", min: 0, max: last, value: 0, ariaLabel: "Step", oninput: () => show(+slider.value),
});
const back = element("button", { onclick: () => show(+slider.value - 1) }, "Back");
const next = element("button", { onclick: () => show(+slider.value + 1) }, "Next");
const [requests, pages, tree] = ["requests", "pages", "tree"].map((className) =>
  element("div", { className }));
const stored = element("h2", {});

function request({ name, state, ran, parts, table }) {
  const kinds = ["reused", "computed", "to-come", "reply"];
  const held = table.length ? `, table [${table.join(", ")}]` : "";
  return element("p", { className: ran ? "ran" : "" },
    element("b", {}, `${name}: ${state}${held}`), element("br", {}),
    ...parts.map((text, part) => element("span", { className: kinds[part] }, text)));
}

function page(number, held) {
  const kind = !held ? "free" : held.holders.join() === "store" ? "kept" : "in-use";
  return element("div", { className: kind },
    element("b", {}, `${number}: ${held ? held.holders.join(", ") : "free"}`),
    element("span", {}, held ? held.words.join("") : ""));
}

function show(wanted) {
  const number = (slider.value = Math.min(Math.max(wanted, 0), last));
  const step = data.steps[number];
  back.ariaDisabled = String(number === 0); // a disabled button would drop the keyboard's focus
  next.ariaDisabled = String(number === last);
  says.textContent = `Step ${number + 1} of ${last + 1}. ${step.events.join(" ")}`;
  requests.replaceChildren(...step.requests.map(request));
  pages.replaceChildren(...Array.from({ length: data.pages }, (_, at) => page(at, step.pages[at])));
  stored.textContent = `The store's tree: ${step.stored} of ${data.budget} tokens`;
  tree.replaceChildren(...step.tree.map(([depth, text]) =>
    element("div", { style: `margin-left: ${depth * 1.2}em` }, `└ ${text}`)));
}

play.append(
  element("div", { className: "steering" }, element("p", { className: "controls" }, back, slider, next), says),
  element("h2", {}, "Requests"),
  legend({ reused: "reused", computed: "computed", reply: "the reply", ran: "in this step" }), requests,
  element("h2", {}, "Pages, and who holds them"), pages, stored, tree);
show(0);
