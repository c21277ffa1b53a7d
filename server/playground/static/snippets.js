// A request as code that sends it again.

import { ROOT } from "./api.js";
import { write } from "./json.js";
import { key } from "./key.js";

const PYTHON_KEYWORDS = { true: "True", false: "False", null: "None" };

/** A quoted here-document has no limit on its length, and the shell expands nothing in it. */
export const asCurl = (request) => `\
curl -sSN --globoff '${ROOT.replaceAll("'", "%27")}v1/chat/completions' \\
${key ? '  -H "Authorization: Bearer $OPENAI_API_KEY" \\\n' : ""}\
  -H 'Content-Type: application/json' --data-binary @- <<'END'
${write(request)}
END
`;

export function asPython({ field_confidence, ...standard }) {
  const extra_body = field_confidence && { field_confidence };
  const keywordArguments = Object.entries({ ...standard, extra_body })
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `    ${name}=${write(value, PYTHON_KEYWORDS, "    ")},\n`);
  return `\
${key ? "import os\n\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${write(`${ROOT}v1`)}, api_key=${key ? 'os.environ["OPENAI_API_KEY"]' : '"unused"'})
stream = client.chat.completions.create(
${keywordArguments.join("")})
for chunk in stream:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)
        if choice.finish_reason:
            print(${field_confidence ? '"", choice.field_confidence, sep="\\n"' : ""})
`;
}
