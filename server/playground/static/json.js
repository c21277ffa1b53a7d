// JSON.parse would round numbers, move keys such as "2" to the front, and refuse an unfinished answer.

/** A number, true, false or null, as it was spelled. */
export class Bare {
  constructor(text) {
    this.text = text;
  }
}

// A string, which may break off within an escape; a bracket; or a bare value.
const LEXEME = /"((?:[^"\\]|\\u[\da-fA-F]{4}|\\[^u])*)(?:"|.*$)|[[\]{}]|[^\s[\]{},:"]+/gs;
// Terminals and editors would act on these, or hide them.
const INVISIBLE = /[\x7f-\xa0\u2028-\u202e\u2066-\u2069\ufeff]/g;
const LINE_LENGTH = 90;

/** Reads JSON, or the beginning of JSON, into strings, Bares, arrays and Maps. */
export function read(text, keepsRepeats = false) {
  const lexemes = text.matchAll(LEXEME);

  function* values() {
    for (let value; (value = next()) !== undefined; ) yield value;
  }

  function members(row) {
    const found = new Map();
    for (let at = 1; at < row.length; at += 2) {
      // A String object is a key of its own, however it is spelled.
      found.set(keepsRepeats ? new String(row[at - 1]) : row[at - 1], row[at]);
    }
    return found;
  }

  function next() {
    const [lexeme = "]", characters] = lexemes.next().value ?? [];
    if (characters !== undefined) return JSON.parse(`"${characters}"`);
    if (lexeme === "[") return [...values()];
    if (lexeme === "{") return members([...values()]);
    return "]}".includes(lexeme) ? undefined : new Bare(lexeme);
  }

  return next();
}

/** Writes plain values and what `read` gives. With Python's `keywords`, the result is a Python literal. */
export function write(value, keywords = {}, indent = "") {
  if (typeof value === "string") return JSON.stringify(value).replace(INVISIBLE, escaped);
  if (value instanceof Bare || typeof value !== "object") {
    const text = value.text ?? String(value);
    return keywords[text] ?? text;
  }
  const inner = `${indent}  `;
  const isList = Array.isArray(value);
  const [open, close] = isList ? "[]" : "{}";
  const members = [...(value instanceof Map ? value : Object.entries(value))]
    .filter(([, member]) => member !== undefined)
    .map(([key, member]) => (isList ? "" : `${write(key)}: `) + write(member, keywords, inner));
  const line = open + members.join(", ") + close;
  if (!members.length || indent.length + line.length <= LINE_LENGTH) return line;
  return `${open}\n${inner}${members.join(`,\n${inner}`)}\n${indent}${close}`;
}

const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
