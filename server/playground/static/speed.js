// How fast an answer came, by this browser's clock and the server's count of tokens.

export class Speed {
  #start;
  #first;
  #last;
  #cachedPercent;

  constructor(start) {
    this.#start = start;
  }

  record(time, { completion_tokens: tokens, prompt_tokens, prompt_tokens_details }) {
    this.#cachedPercent = Math.floor((100 * prompt_tokens_details.cached_tokens) / prompt_tokens);
    if (tokens <= (this.#last?.tokens ?? 0)) return;
    this.#last = { time, tokens };
    if (!this.#first || this.#first.time === time) this.#first = this.#last;
  }

  /** Pairs of a number and its unit. The rate leaves out the first arrival, whose time went to the prompt. */
  figures() {
    if (!this.#first) return [];
    const [first, last] = [this.#first, this.#last];
    const wait = first.time - this.#start;
    const rate = (1000 * (last.tokens - first.tokens)) / (last.time - first.time);
    return [
      [wait < 1000 ? `${wait.toFixed(0)} ms` : `${(wait / 1000).toFixed(2)} s`, "to first token"],
      [last === first ? "–" : rate.toFixed(rate < 10 ? 1 : 0), "tokens/s"],
      [String(last.tokens), last.tokens === 1 ? "token" : "tokens"],
      ...(this.#cachedPercent ? [[`${this.#cachedPercent}%`, "cached"]] : []),
    ];
  }
}
