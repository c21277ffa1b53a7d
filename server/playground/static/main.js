// The conversation, and the controls that drive it.

import { call, callForJson } from "./api.js";
import { Attachment } from "./attachment.js";
import * as composer from "./composer.js";
import { codeButtons } from "./copying.js";
import { byId, showProblem } from "./dom.js";
import { requestFor } from "./request.js";
import * as settings from "./settings.js";
import { Turn } from "./turn.js";

const SAMPLE_PROMPT = "Give the store, date and total of this receipt as JSON.";
const hasKeyboard = matchMedia("(hover: hover)").matches;
const scroller = byId("scroller");
const turns = [];
let model;
let running; // the AbortController of the answer that is coming

const offerFocus = () => hasKeyboard && composer.focus(); // on a phone, it would cover the page with keys
const report = (error) => showProblem(error.message);

/** Nothing if there is no message, or if a setting is wrong. */
async function nextRequest(message) {
  if (!message?.length) return composer.focus();
  if (!model) await findModel();
  const chosen = model && settings.current();
  return chosen && requestFor(model, turns, message, chosen);
}

const sendDraft = async () => send(await composer.message(), composer.clear);

async function send(message, onSent) {
  const request = await nextRequest(message);
  if (!request || running) return;
  const { signal } = setRunning(new AbortController());
  const turn = new Turn(message, request, latestFiles(message), takeBack);
  turns.push(turn);
  byId("turns").append(turn.node);
  scroller.scrollTop = scroller.scrollHeight;
  showProblem("");
  onSent();
  try {
    await turn.run(signal);
  } catch (error) {
    if (turns.includes(turn)) takeBack();
    if (!signal.aborted) report(error);
  }
  setRunning(undefined);
}

/** A follow-up without files is about the last ones that were sent. */
function latestFiles(message) {
  const messages = [...turns.map((turn) => turn.message), message];
  const files = messages.map((parts) => parts.filter((part) => !composer.isText(part)));
  return files.findLast((some) => some.length) ?? [];
}

/** Moves the last message back into the composer, and drops its answer. */
function takeBack() {
  const { node, message } = turns.pop();
  node.remove();
  composer.prepend(message);
}

function setRunning(controller) {
  byId("send").textContent = controller ? "Stop" : "Send";
  byId("send").classList.toggle("primary", !controller);
  return (running = controller);
}

function startAgain() {
  running?.abort();
  turns.length = 0;
  byId("turns").replaceChildren();
  showProblem("");
  offerFocus();
}

async function readSample() {
  const [picture, text] = await Promise.all([
    call("playground/receipt.jpg").then((response) => response.blob()),
    call("playground/receipt.schema.json").then((response) => response.text()),
  ]);
  const schema = text.trim();
  if (!["", schema].includes(settings.schemaText()) && !confirm("Replace your schema with the sample’s?")) return;
  const receipt = new Attachment(new File([picture], "receipt.jpg", { type: picture.type }));
  await receipt.loaded;
  settings.set({ schema, hasSchema: true });
  send([receipt, SAMPLE_PROMPT], offerFocus);
}

async function findModel() {
  const card = await callForJson("v1/models").then(({ data }) => data[0], report);
  if (!card) return;
  model = card.id;
  Object.assign(byId("model"), { textContent: model.split("/").at(-1), title: model });
  document.body.classList.toggle("text-only", !card.architecture.input_modalities.includes("image"));
}

/** Keeps the end of a growing answer in view, unless the reader has scrolled away from it. */
function followAnswers() {
  let hiddenBefore = 0;
  const observer = new ResizeObserver(() => {
    const hidden = scroller.scrollHeight - scroller.clientHeight;
    if (turns.length && scroller.scrollTop > hiddenBefore - 40) scroller.scrollTop = hidden;
    hiddenBefore = hidden;
  });
  observer.observe(byId("turns"));
  observer.observe(scroller);
}

byId("send").onclick = ({ detail: clicks }) => {
  if (clicks < 2) running ? running.abort() : sendDraft(); // a double click would undo itself
};
byId("new-chat").onclick = startAgain;
byId("sample").onclick = () => readSample().catch(report);
byId("draft-code").append(...codeButtons(async () => nextRequest(await composer.message())));

addEventListener("keydown", (event) => {
  if (event.isComposing || document.querySelector("dialog[open], :popover-open")) return;
  if (event.key === "Escape") running?.abort();
  const isPlainSend = hasKeyboard && !event.shiftKey && event.target.matches("#draft textarea");
  if (event.key === "Enter" && (isPlainSend || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    sendDraft();
  }
});

followAnswers();
offerFocus();
findModel();
