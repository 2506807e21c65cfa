"use strict";
const says = announcer();
const bar = element("div", { className: "bar", role: "img" });
const form = element("div", { className: "choices" });
const sums = element("dl", { className: "sums" });
const menus = [];

function menu(name, label, options, usual = options[0]) {
  const made = element("select", { id: `choose-${name}`, oninput: () => choose(name, made.value) },
    ...options.map((text) => element("option", {}, text)));
  form.append(element("label", { htmlFor: made.id }, label), made);
  menus.push((choices) => (made.value = options.includes(choices.get(name)) ? choices.get(name) : usual));
  return made;
}

const model = menu("model", "Model", Object.keys(data.models), "Llama 3.1 8B");
const context = menu("tokens", "Tokens in a conversation", data.contexts.map(count), count(8192));
const dtype = menu("cache", "The cache's numbers", data.dtypes);
const bits = menu("bits", "Bits in a weight", data.bits.map(String));
const device = menu("device", "Device", Object.keys(data.devices));

function show(choices) {
  menus.forEach((set) => set(choices));
  const chosen = data.models[model.value];
  const one = chosen.sequences[dtype.value][context.selectedIndex];
  const weights = chosen.weights[bits.value];
  const users = one.users[bits.value][device.selectedIndex];
  const gigabytes = data.devices[device.value];
  const fits = weights.bytes <= gigabytes * 1e9;
  const limit = one.tokens < data.contexts[context.selectedIndex]
    ? `${model.value} can take only ${count(one.tokens)} tokens, so that many are counted. ` : "";
  const room = fits ? `which leaves room for ${count(users)} ${users === 1 ? "user" : "users"} at once`
    : "which is more than this device has. Try fewer bits in a weight, or a larger device";
  says.textContent = bar.ariaLabel =
    `${limit}One conversation takes ${one.shown}. The weights take ${weights.shown}, ${room}.`;

  const part = (className, bytes) =>
    element("i", { className, style: `width: ${Math.min(100, bytes / gigabytes / 1e7)}%` });
  bar.replaceChildren(part("weights", weights.bytes), ...(users > 100 ? [part("reused", users * one.bytes)]
    : Array.from({ length: users }, () => part("reused", one.bytes))));

  const lines = [
    ...one.sums,
    ["One conversation, in all", one.shown],
    ["The weights", `about ${chosen.billions} billion × ${bits.value} bits ÷ 8 = ${weights.shown}`],
    ["Users", fits ? `(${count(gigabytes)} GB − ${weights.shown}) ÷ ${one.shown}, rounded down = ${count(users)}`
      : "none"],
  ];
  sums.replaceChildren(...lines.flatMap(([what, sum]) => [element("dt", {}, what), element("dd", {}, sum)]));
}

play.append(
  form, says, bar, legend({ weights: "the weights", reused: "users' caches" }),
  element("h2", {}, "The arithmetic"), sums,
  element("p", { className: "legend" }, "Sizes are shown rounded, and the sums use the exact ones."));
const choose = shownFromTheAddress(show);
