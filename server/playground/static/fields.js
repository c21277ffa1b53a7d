// A JSON answer as rows of fields, shaded by confidence.

import { element } from "./dom.js";
import { Bare, read, write } from "./json.js";

const LEVELS = [
  { name: "high", from: 0.8 },
  { name: "medium", from: 0.5 },
  { name: "low", from: 0 },
];

/** `confidence` maps JSON pointers to probabilities, and comes only at the answer's end. */
export function fieldList(answer, confidence) {
  function item(name, value, pointer) {
    const label = element("span.name", {}, name);
    const members = membersOf(value);
    if (members.length) return element("li.group", {}, label, list(members, pointer));
    const probability = confidence?.[pointer];
    const level = LEVELS.find(({ from }) => probability >= from)?.name;
    const score = level ? gauge(probability, level) : confidence && element("span.score", {}, "cut off");
    return element(`li.field.${level ?? "unscored"}`, { title: pointer }, label, shown(value), score);
  }

  function list(members, pointer) {
    const items = members.map(([key, value]) =>
      item(typeof key === "number" ? `#${key + 1}` : String(key), value, `${pointer}/${pointerStep(key)}`),
    );
    return element("ul", {}, ...items);
  }

  const root = read(answer, true);
  const members = membersOf(root);
  if (members.length) return list(members, "");
  return element("ul", {}, confidence && root !== undefined && item("answer", root, ""));
}

const membersOf = (value) => [...(value?.entries?.() ?? [])];
const pointerStep = (key) => String(key).replaceAll("~", "~0").replaceAll("/", "~1");

function shown(value) {
  if (value && typeof value === "string") return element("span.value", { dir: "auto" }, value);
  return element(value instanceof Bare ? "code.value" : "code.value.empty", {}, write(value));
}

function gauge(probability, level) {
  const bar = element("i");
  bar.style.setProperty("--share", probability);
  // Rounded down, so that the number never crosses into the next level.
  return element("span.score", {}, element("b", {}, `${Math.floor(100 * probability)}%`), ` ${level}`, bar);
}
