// Calls to the server. Each failure is an Error whose message is for the user.

import { write } from "./json.js";
import { askForKey, key } from "./key.js";

export const ROOT = new URL("..", import.meta.url).href;

export async function call(path, options = {}) {
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(ROOT + path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey())) return call(path, options);
  const body = await response.json().catch(() => null); // a proxy may answer in HTML
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export const callForJson = async (path, options) => (await call(path, options)).json();

/** Yields each chunk of the answer, with the time at which its bytes arrived. */
export async function* streamChat(request, signal) {
  const headers = { "content-type": "application/json" };
  const body = write(request);
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the answer ended.");
    const time = performance.now();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield { chunk, time };
    }
  }
}
