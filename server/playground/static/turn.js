// One message and its answer.

import { streamChat } from "./api.js";
import { isText } from "./composer.js";
import { codeButtons, copyButton } from "./copying.js";
import { element } from "./dom.js";
import { fieldList } from "./fields.js";
import { Speed } from "./speed.js";

const CUT_OFF = "Cut off: the answer reached max tokens or the end of the model’s context.";

export class Turn {
  answer = "";
  #request;
  #text = element("div.answer", { dir: "auto" });
  #fields = element("div.fields");
  #figures = element("p.figures");
  #footer = element("div.footer", {}, this.#figures);

  /** The `sources` are the attachments to show beside the fields, if the request has a schema. */
  constructor(message, request, sources, onEdit) {
    this.message = message;
    this.#request = request;
    const shown = (part) => (isText(part) ? element("p", { dir: "auto" }, part) : part.thumbnail());
    this.node = element(
      "article.turn",
      { ariaBusy: "true" },
      element("div.message", { role: "group", ariaLabel: "You" }, ...message.map(shown)),
      request.response_format ? this.#reading(sources) : this.#text,
      this.#footer,
    );
    const edit = element("button.quiet.edit", { onclick: onEdit, title: "Take this message back" }, "Edit");
    const copyAnswer = copyButton("Copy answer", () => this.answer);
    this.#footer.append(element("div.actions", {}, edit, copyAnswer, ...codeButtons(() => request)));
  }

  /** Throws if the server fails, or if the `signal` comes before any text. */
  async run(signal) {
    const speed = new Speed(performance.now());
    try {
      for await (const { chunk, time } of streamChat(this.#request, signal)) {
        speed.record(time, chunk.usage);
        this.#showFigures(speed.figures());
        for (const choice of chunk.choices) this.#take(choice);
      }
    } catch (error) {
      if (!signal.aborted || !this.answer) throw error;
      this.#note("Stopped.");
    }
    this.node.ariaBusy = "false";
  }

  #reading(sources) {
    const pages = sources.flatMap((source) => source.allPages());
    const heading = element("h2", {}, "Fields ", element("span", {}, "Confidence"));
    const hasRoom = innerWidth > innerHeight;
    const json = element("details", { open: hasRoom }, element("summary", {}, "JSON"), this.#text);
    const result = element("div.result", {}, heading, this.#fields, json);
    return element("div.reading", {}, pages.length && element("div.pages", {}, ...pages), result);
  }

  #take({ delta, finish_reason, field_confidence }) {
    if (delta.content) {
      this.answer += delta.content;
      this.#text.append(delta.content);
    }
    if (this.#request.response_format) this.#fields.replaceChildren(fieldList(this.answer, field_confidence));
    if (finish_reason === "length") this.#note(CUT_OFF);
    else if (finish_reason && !this.answer) this.#note("The model gave an empty answer.");
  }

  #showFigures(figures) {
    const shown = figures.map(([number, unit]) => element("span", {}, element("b", {}, number), ` ${unit} `));
    this.#figures.replaceChildren(...shown);
  }

  #note(text) {
    this.#footer.before(element("p.note", {}, text));
  }
}
