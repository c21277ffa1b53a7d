// A picture, PDF or video in a message: its bytes for the server, and its pages or frames for the eye.

import { callForJson } from "./api.js";
import { byId, element } from "./dom.js";

const BROWSER_FORMATS = /^image\/(jpeg|png|webp|gif|bmp|avif)$/;

export class Attachment {
  previews = [];
  pages = 1;
  seconds = 0; // of a video

  constructor(file) {
    this.name = file.name;
    this.loaded = this.#load(file);
  }

  async #load(file) {
    this.isPdf = (await file.slice(0, 5).text()) === "%PDF-";
    this.dataUrl = await asDataUrl(this.isPdf ? new Blob([file], { type: "application/pdf" }) : file);
    if (BROWSER_FORMATS.test(file.type) && (await canShow(this.dataUrl))) this.previews = [this.dataUrl];
    else Object.assign(this, await callForJson("playground/preview", { method: "POST", body: file }));
  }

  asPart(detail) {
    return this.isPdf || this.seconds
      ? { type: "file", file: { filename: this.name, detail, file_data: this.dataUrl } }
      : { type: "image_url", image_url: { detail, url: this.dataUrl } };
  }

  thumbnail() {
    const caption = element("figcaption", {}, element("span", { title: this.name }, this.name));
    const figure = element("figure.thumbnail", { ariaBusy: "true" }, caption);
    const show = () => {
      figure.ariaBusy = "false";
      figure.prepend(this.#page(0));
      const length = this.seconds ? `${this.seconds.toFixed(1)} s` : `${this.pages} pages`;
      if (this.pages > 1) caption.append(element("small", {}, length));
    };
    this.loaded.then(show, () => {}); // the composer reports the failure
    return figure;
  }

  allPages() {
    const unseen = this.pages - this.previews.length;
    const pages = this.previews.map((_, index) => this.#page(index));
    return unseen ? [...pages, element("small", {}, `${this.name} has ${this.pages} pages in all.`)] : pages;
  }

  #page(index) {
    const unit = this.seconds ? "frame" : "page";
    const alt = this.pages > 1 ? `${this.name}, ${unit} ${index + 1}` : this.name;
    const picture = { src: this.previews[index], alt, draggable: false };
    const onclick = () => enlarge(picture);
    return element("button.page", { title: "Enlarge", onclick }, element("img", picture));
  }
}

function enlarge(picture) {
  const viewer = byId("viewer");
  Object.assign(viewer.querySelector("img"), picture);
  viewer.onclick = () => viewer.close();
  viewer.showModal();
}

function asDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

function canShow(src) {
  return new Promise((resolve) => {
    element("img", { src, onload: () => resolve(true), onerror: () => resolve(false) });
  });
}
