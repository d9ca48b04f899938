// node.cjs URL METHOD ARGUMENTS: calls the OpenAI SDK's METHOD, such as chat.completions.create.
// Prints a line of JSON for the reply, for each chunk of a stream, and for an error of the SDK's.
const { OpenAI, APIError } = require("openai");

const [url, method, request] = process.argv.slice(2);
const print = (value) => console.log(JSON.stringify(value));

async function main() {
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused", maxRetries: 0 });
  const path = method.split(".");
  const name = path.pop();
  const resource = path.reduce((parent, key) => parent[key], client);
  const reply = await resource[name](JSON.parse(request));
  if (!reply[Symbol.asyncIterator]) return print(reply);
  for await (const chunk of reply) print(chunk);
}

main().catch((error) => {
  if (!(error instanceof APIError)) throw error;
  print({ raised: error.constructor.name, status: error.status ?? null, code: error.code });
});
