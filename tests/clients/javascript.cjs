// The OpenAI SDK for JavaScript, with both generations of Zod.

const assert = require("node:assert/strict");
const { createReadStream, readFileSync } = require("node:fs");
const { test } = require("node:test");
const { OpenAI, toFile } = require("openai");
const { zodFunction, zodResponseFormat, zodResponsesFunction, zodTextFormat } = require("openai/helpers/zod");

const client = new OpenAI({ maxRetries: 0 });
const url = `data:image/jpeg;base64,${readFileSync(process.env.RECEIPT, "base64")}`;
const text = "Give the store, date and total of this receipt as JSON.";
const truth = { store: "Corner Kitchen", date: "2020-09-07", total: 26.65 };
const options = { model: "smolvlm", temperature: 0 };
const chat = {
  ...options,
  messages: [{ role: "user", content: [{ type: "image_url", image_url: { url } }, { type: "text", text }] }],
};
const response = {
  ...options,
  input: [{ role: "user", content: [{ type: "input_image", image_url: url }, { type: "input_text", text }] }],
};

for (const name of ["zod", "zod3"]) {
  const { z } = require(name);
  const Receipt = z.object({ store: z.string(), date: z.string().date(), total: z.number().positive().nullable() });
  const tool = { name: "save", description: "Save a receipt.", parameters: Receipt };

  test(`${name}: chat, parsed and streamed`, async () => {
    const body = { ...chat, response_format: zodResponseFormat(Receipt, "receipt") };
    assert.deepEqual((await client.chat.completions.parse(body)).choices[0].message.parsed, truth);
    assert.deepEqual((await client.chat.completions.stream(body).finalMessage()).parsed, truth);
  });

  test(`${name}: a streamed call`, async () => {
    const body = { ...chat, tools: [zodFunction(tool)], tool_choice: "required" };
    const { tool_calls } = await client.chat.completions.stream(body).finalMessage();
    assert.deepEqual(tool_calls.map((call) => call.function.parsed_arguments), [truth]);
  });

  test(`${name}: responses`, async () => {
    const body = { ...response, text: { format: zodTextFormat(Receipt, "receipt") } };
    assert.deepEqual((await client.responses.parse(body)).output_parsed, truth);
    assert.deepEqual((await client.responses.stream(body).finalResponse()).output_parsed, truth);
    const calling = { ...response, tools: [zodResponsesFunction(tool)], tool_choice: "required" };
    const { output } = await client.responses.stream(calling).finalResponse();
    assert.deepEqual(output.map((call) => call.parsed_arguments), [truth]);
  });
}

test("a tool is run, and the answer follows", async () => {
  const asked = [];
  const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
  const weather = (given) => asked.push(given) && "Snow";
  const description = "Get the current weather in a city.";
  const runner = client.chat.completions.runTools({
    ...options,
    stream: true,
    max_tokens: 60,
    messages: [{ role: "user", content: "Get the current weather in Oslo." }],
    tools: [{ type: "function", function: { name: "get_weather", description, parameters, function: weather } }],
  });
  assert.match(await runner.finalContent(), /snow/i);
  assert.deepEqual(asked.map(JSON.parse), [{ city: "Oslo" }]);
});

test("completions and errors", async () => {
  const { choices } = await client.completions.create({ ...options, prompt: "1, 2, 3,", max_tokens: 2 });
  assert.equal(choices[0].text, " 4");
  await assert.rejects(client.chat.completions.create({ ...chat, n: 0 }), { status: 400, param: "n" });
});

test("a batch about an uploaded picture", async () => {
  const expires_after = { anchor: "created_at", seconds: 3600 };
  const upload = (file, purpose) => client.files.create({ file, purpose, expires_after });
  const picture = await upload(createReadStream(process.env.RECEIPT), "vision");
  const content = [{ type: "file", file: { file_id: picture.id } }, { type: "text", text: "What is the total?" }];
  const guided_regex = "[0-9]+\\.[0-9]{2}";
  const line = { custom_id: "a", body: { ...options, guided_regex, messages: [{ role: "user", content }] } };
  const input = await upload(await toFile(Buffer.from(JSON.stringify(line)), "requests.jsonl"), "batch");
  let batch = await client.batches.create({
    input_file_id: input.id,
    endpoint: "/v1/chat/completions",
    completion_window: "24h",
    output_expires_after: expires_after,
  });
  while (["validating", "in_progress", "finalizing"].includes(batch.status)) batch = await client.batches.retrieve(batch.id);
  const { response } = await (await client.files.content(batch.output_file_id)).json();
  assert.equal(response.body.choices[0].message.content, "26.65");
});
