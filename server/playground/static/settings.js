// The side panel.

import { byId } from "./dom.js";
import { read } from "./json.js";
import { recall, remember } from "./memory.js";

const form = byId("settings");
const inputs = form.elements;
const stateOf = (input) => (input.type === "checkbox" ? "checked" : "value");

export const schemaText = () => inputs.schema.value.trim(); // which also takes off a byte-order mark

/** Null if a setting is wrong, which the user is then shown. */
export function current() {
  if (!form.checkValidity()) {
    if (!form.offsetParent) byId("panel").showPopover();
    form.reportValidity();
    return null;
  }
  return {
    schema: inputs.hasSchema.checked ? read(schemaText()) : undefined,
    system: inputs.system.value,
    temperature: inputs.temperature.valueAsNumber,
    maxTokens: inputs.maxTokens.valueAsNumber || undefined,
    detail: inputs.detail.value,
  };
}

export function set(values) {
  for (const input of inputs) {
    if (input.name in values) input[stateOf(input)] = values[input.name];
  }
  const problem = inputs.hasSchema.checked ? problemWithSchema(schemaText()) : "";
  inputs.schema.setCustomValidity(problem);
  byId("schema-problem").textContent = problem;
  byId("schema-badge").hidden = !inputs.hasSchema.checked;
  remember("settings", Object.fromEntries([...inputs].map((input) => [input.name, input[stateOf(input)]])));
}

function problemWithSchema(text) {
  if (!text) return "Write a JSON schema, or turn this off.";
  try {
    return JSON.parse(text)?.constructor === Object ? "" : "A schema is a JSON object.";
  } catch (error) {
    return `This is not JSON. ${error.message}`;
  }
}

form.oninput = ({ target }) => set(target === inputs.schema ? { hasSchema: /\S/.test(target.value) } : {});
inputs.schema.ondrop = async (event) => {
  const [file] = event.dataTransfer.files;
  if (!file?.name.toLowerCase().endsWith(".json")) return;
  event.preventDefault();
  set({ schema: await file.text(), hasSchema: true });
};
set(recall("settings") ?? {});
