// `data.effect` and `data.attention` are [parts][tokens]. A choice is a token or a part.
const all = (selector) => [...document.querySelectorAll(selector)];
const [main] = all("main"), [title] = all("#choice"), [strongest] = all("#strongest");
const tokens = all(".token"), parts = all(".part");
const SHOWN = 5, LEAST = { effect: Math.log(1.1), attention: 0.0005 };
let chosen, isPinned = false;

const textOf = (element) => (element.querySelector(".text") ?? element).textContent;
const quoted = (element) => `“${textOf(element).trim() || "↵"}”`;

function written(value) {
  if (main.dataset.view === "attention") return `${(100 * value).toFixed(1)}%`;
  const factor = Math.exp(value);
  return factor > 1000 ? "over 1,000×" : `${factor.toFixed(factor < 9.95 ? 1 : 0)}×`;
}

function labelOf(element) {
  const role = element.querySelector(".role");
  if (role) return `${role.textContent}: ${textOf(element).trim()}`;
  const at = tokens.indexOf(element), before = tokens.slice(Math.max(at - 3, 0), at);
  return `${at > 3 ? "…" : ""}${before.map(textOf).join("")} ${quoted(element)}`;
}

function entry(label, figure, light) {
  const [item, name, number] = ["li", "bdi", "b"].map((tag) => document.createElement(tag));
  name.textContent = label;
  number.textContent = figure;
  item.style.setProperty("--light", light);
  item.append(name, number);
  return item;
}

function choose(element) {
  chosen = element;
  const view = main.dataset.view, isToken = tokens.includes(element);
  const [own, others] = isToken ? [tokens, parts] : [parts, tokens], at = own.indexOf(element);
  const values = isToken ? data[view].map((row) => row[at]) : data[view][at];
  // An effect too small to count as a use never gets the full light.
  const most = values.reduce((a, b) => Math.max(a, b), view === "effect" ? data.used : LEAST[view]);
  const lights = values.map((value) => Math.max(value, 0) / most);
  for (const other of own) {
    other.style.removeProperty("--light");
    other.setAttribute("aria-selected", other === element);
    other.tabIndex = other === element ? 0 : -1;
  }
  others.forEach((other, i) => {
    other.style.setProperty("--light", lights[i]);
    other.setAttribute("aria-selected", false);
  });

  title.textContent = `${isToken ? "Behind" : "From"} ${quoted(element)}`;
  const order = [...values.keys()].filter((i) => values[i] >= LEAST[view]);
  const entries = order.sort((a, b) => values[b] - values[a]).slice(0, SHOWN)
    .map((i) => entry(labelOf(others[i]), written(values[i]), lights[i]));
  const nothing = isToken ? "No part matters much to this token." : "It matters to no token.";
  strongest.replaceChildren(...(entries.length ? entries : [entry(nothing, "", 0)]));
}

function pin(element) {
  isPinned = true;
  choose(element);
  element.focus({ preventScroll: true });
}

for (const own of [tokens, parts]) {
  const forward = getComputedStyle(own[0].parentElement).direction === "rtl" ? -1 : 1;
  own.forEach((element, at) => {
    element.tabIndex = at ? -1 : 0;
    element.addEventListener("click", () => {
      pin(element);
      if (own === tokens) element.scrollIntoView({ block: "nearest" });
    });
    element.addEventListener("focus", () => element.matches(":focus-visible") && pin(element));
    element.addEventListener("mousemove", () => isPinned || chosen === element || choose(element));
    element.addEventListener("keydown", (event) => {
      const steps = { ArrowRight: forward, ArrowLeft: -forward, ArrowDown: 1, ArrowUp: -1 };
      const next = { Home: own[0], End: own.at(-1) }[event.key] ?? own[at + steps[event.key]];
      if (!next || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      pin(next);
      next.scrollIntoView({ block: "nearest" });
    });
  });
}
for (const radio of all("#views input")) {
  radio.addEventListener("change", () => {
    main.dataset.view = radio.value;
    choose(chosen);
  });
}
for (const button of all(".show")) {
  button.addEventListener("click", () => {
    pin(parts[button.dataset.part]);
    main.scrollIntoView();
  });
}

// At first, the token that depends the most on one part.
const peaks = tokens.map((_, at) => Math.max(...data.effect.map((row) => row[at])));
main.dataset.view = all("#views input:checked")[0].value;
choose(tokens[peaks.indexOf(peaks.reduce((a, b) => Math.max(a, b)))]);
