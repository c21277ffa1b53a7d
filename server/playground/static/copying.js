// Buttons that copy.

import { element, showProblem } from "./dom.js";
import { asCurl, asPython } from "./snippets.js";

/** `getRequest` may be async, and gives nothing if there is nothing to copy. */
export function codeButtons(getRequest) {
  return Object.entries({ curl: asCurl, Python: asPython }).map(([language, asCode]) =>
    copyButton(`Copy as ${language}`, async () => {
      const request = await getRequest();
      return request && asCode(request);
    }),
  );
}

export function copyButton(label, getText) {
  const confirmation = element("span", { role: "status" });
  const button = element("button.quiet.copy", { ariaLabel: label }, element("span", {}, label), confirmation);
  button.onclick = async () => {
    const text = await getText();
    if (!text) return;
    if (!(await copy(text))) return showProblem("The browser did not allow copying.");
    confirmation.textContent = "Copied";
    setTimeout(() => confirmation.replaceChildren(), 1500);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // There is no clipboard API over plain HTTP, which is how a phone reaches a server on its network.
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    const isCopied = document.execCommand("copy");
    document.oncopy = null;
    return isCopied;
  }
}
