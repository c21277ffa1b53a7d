// A conversation and its settings, as the body of a chat request.

import { isText } from "./composer.js";

export function requestFor(model, turns, message, { schema, system, temperature, maxTokens, detail }) {
  const asPart = (part) => (isText(part) ? { type: "text", text: part } : part.asPart(detail));
  const fromUser = (parts) => ({ role: "user", content: parts.map(asPart) });
  return {
    model,
    temperature,
    max_tokens: maxTokens,
    stream: true,
    // A chunk may hold several tokens, so each one has to bring the count.
    stream_options: { include_usage: true, continuous_usage_stats: true },
    response_format: schema && { type: "json_schema", json_schema: { name: "answer", schema } },
    field_confidence: schema && true,
    messages: [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...turns.flatMap((turn) => [fromUser(turn.message), { role: "assistant", content: turn.answer }]),
      fromUser(message),
    ],
  };
}
