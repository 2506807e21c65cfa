"use strict";
const says = announcer();
const bar = element("div", { className: "bar", role: "img" });
const form = element("div", { className: "choices" });

function choice(label, input) {
  input.id = `choose-${form.children.length}`;
  input.oninput = show;
  form.append(element("label", { htmlFor: input.id }, label), input);
  return input;
}

const menu = (options) => element("select", {}, ...options.map((text) => element("option", {}, text)));
const model = choice("Model", menu(Object.keys(data.models)));
const context = choice("Tokens in a conversation", menu([]));
const dtype = choice("The cache's numbers", menu(data.dtypes));
const bits = choice("Bits in a weight", menu(data.bits));
const device = choice("Device", menu(Object.keys(data.devices)));

function show() {
  const chosen = data.models[model.value];
  if (context.length !== chosen.contexts.length) { // each model has its own limit
    const before = context.length ? context.selectedIndex : 3;
    context.replaceChildren(...chosen.contexts.map((tokens) => element("option", {}, count(tokens))));
    context.selectedIndex = Math.min(before, context.length - 1);
  }
  const cache = chosen.caches[dtype.value];
  const one = cache.sequences[context.selectedIndex];
  const weights = chosen.weights[bits.value];
  const users = one.users[bits.value][device.selectedIndex];
  const memory = data.devices[device.value] * 1e9;
  const room = weights.bytes > memory ? "which is more than this device has"
    : `which leaves room for ${count(users)} ${users === 1 ? "user" : "users"} at once`;
  says.textContent = bar.ariaLabel =
    `${model.value} has ${chosen.layers} layers. Each further token adds ${count(cache.perToken)} ` +
    `bytes, and one conversation takes ${one.shown}. The weights take ${weights.shown}, ${room}.`;
  const part = (className, bytes) =>
    element("i", { className, style: `width: ${Math.min(100, (100 * bytes) / memory)}%` });
  bar.replaceChildren(part("weights", weights.bytes), users > 100 ? part("reused", users * one.bytes)
    : "", ...Array.from({ length: users > 100 ? 0 : users }, () => part("reused", one.bytes)));
}

play.append(form, says, bar, legend({ weights: "the weights", reused: "users' caches" }));
model.value = "Llama 3.1 8B";
show();
