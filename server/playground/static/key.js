// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";
import { recall, remember } from "./memory.js";

export let key = recall("key");
let asking;

/** Resolves to whether a key was given. Requests that are refused together share one question. */
export function askForKey() {
  return (asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    byId("key-problem").textContent = key ? "The server did not accept that key." : "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isGiven = dialog.returnValue === "use";
      if (isGiven) remember("key", (key = byId("key").value.trim()));
      byId("key").value = "";
      asking = undefined;
      resolve(isGiven);
    };
    dialog.showModal();
  }));
}
