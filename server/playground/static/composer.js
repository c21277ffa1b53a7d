// The message being written. Text boxes and files alternate, with a box at each end.

import { Attachment } from "./attachment.js";
import { addProblem, byId, element, showProblem } from "./dom.js";

const draft = byId("draft");
const attachments = new WeakMap(); // by thumbnail
let lastUsedBox;

const currentBox = () => (lastUsedBox?.isConnected ? lastUsedBox : draft.lastChild);
const parts = () => [...draft.children].map((node) => attachments.get(node) ?? node.value);

export const isText = (part) => typeof part === "string";
export const focus = () => currentBox().focus();

/** Strings and attachments in order, once the files are read. Null if one of them could not be. */
export async function message() {
  const outcomes = await Promise.allSettled(parts().map((part) => part.loaded));
  if (outcomes.some(({ status }) => status === "rejected")) return null;
  if (parts().some((part) => !isText(part) && !part.previews.length)) return message(); // added meanwhile
  return parts().filter((part) => !isText(part) || part.trim());
}

export function clear() {
  const hadFocus = draft.contains(document.activeElement);
  draft.replaceChildren(textBox(""));
  refresh();
  if (hadFocus) focus();
}

/** Puts a message in front of whatever has been typed. */
export function prepend(message) {
  const typed = draft.firstChild;
  const nodes = [textBox("")];
  for (const part of message) {
    if (isText(part)) nodes.at(-1).value = part;
    else nodes.push(thumbnail(part), textBox(""));
  }
  typed.before(...nodes);
  join(nodes.at(-1), typed);
}

/** Splits the text at the caret, and puts the files in the gap. */
function insert(files, box) {
  box ??= currentBox();
  showProblem("");
  for (const file of files) {
    const rest = textBox(box.value.slice(box.selectionEnd));
    box.value = box.value.slice(0, box.selectionEnd);
    box.after(thumbnail(new Attachment(file)), rest);
    box = rest;
    box.setSelectionRange(0, 0);
  }
  refresh();
  box.focus();
}

function remove(figure) {
  if (!figure.isConnected) return;
  const { previousSibling, nextSibling } = figure;
  figure.remove();
  join(previousSibling, nextSibling);
}

function join(first, second) {
  const afterCaret = second.value.length - (second === document.activeElement ? second.selectionEnd : 0);
  const needsBreak = /\S$/.test(first.value) && /^\S/.test(second.value);
  first.value += (needsBreak ? "\n" : "") + second.value;
  second.remove();
  refresh();
  first.focus();
  first.selectionStart = first.selectionEnd = first.value.length - afterCaret;
}

function thumbnail(attachment) {
  const figure = attachment.thumbnail();
  const onclick = () => remove(figure);
  figure.append(element("button.remove", { ariaLabel: `Remove ${attachment.name}`, onclick }, "×"));
  attachments.set(figure, attachment);
  attachment.loaded.catch((error) => {
    addProblem(`${attachment.name}: ${error.message}`);
    remove(figure);
  });
  return figure;
}

function textBox(value) {
  const box = element("textarea", { value, rows: 1, oninput: refresh, onfocus: () => (lastUsedBox = box) });
  box.onkeydown = ({ key, repeat }) => {
    const deletesFile = key === "Backspace" && !repeat && box.selectionEnd === 0 && box.previousSibling;
    if (deletesFile) remove(box.previousSibling);
    return !deletesFile;
  };
  return box;
}

function refresh() {
  // Measuring collapses each box for a moment, which must not scroll anything.
  const { scrollTop, offsetHeight } = draft;
  draft.style.minHeight = `${offsetHeight}px`;
  for (const box of draft.querySelectorAll("textarea")) {
    const next = attachments.get(box.nextSibling);
    box.ariaLabel = next ? `Text before ${next.name}` : "Message";
    box.placeholder = next ? "+" : "Write a message";
    box.style.height = "";
    if (box.value) box.style.height = `${box.scrollHeight}px`;
  }
  draft.style.minHeight = "";
  draft.scrollTop = scrollTop;
}

byId("attach").onclick = () => byId("picker").click();
byId("picker").onchange = ({ target }) => {
  insert([...target.files]);
  target.value = ""; // or the same file could not be picked twice
};

addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs offer a picture of the copied text beside the text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  insert(files);
});

for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    document.body.classList.toggle("dropping", type === "dragover");
    if (event.defaultPrevented) return; // a schema has taken it
    event.preventDefault();
    if (type === "drop") insert(event.dataTransfer.files, event.target.closest("#draft textarea"));
  });
}

addEventListener("resize", refresh);
clear();
