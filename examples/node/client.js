// Streams rollouts to advantaged and prints each answer as a line of JSON.
// Needs a running `advantaged serve`, Node.js 18 or later, and `npm ci` in this folder.
// Usage: node client.js [TARGET] < rollouts.jsonl
// Each line is an object of time-major arrays, in which every row is a real transition.
import { once } from "node:events";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const schema = new URL("../../proto/advantaged/v1/advantage.proto", import.meta.url);
const definition = loadSync(fileURLToPath(schema), { keepCase: true, enums: String, arrays: true });
const { AdvantageService } = grpc.loadPackageDefinition(definition).advantaged.v1;

const FIELDS = [
  "rewards", "values", "last_values", "terminated", "truncated", "final_values", "mask",
  "masked_rewards",
];
const MASKED_REWARDS = new Map([["drop", "MASKED_REWARDS_DROP"], ["carry", "MASKED_REWARDS_CARRY"]]);

const shapeOf = (rows) => (Array.isArray(rows) ? [rows.length, ...shapeOf(rows[0])] : []);

// The numbers of nested arrays in row-major order, each checked against the shape.
function flatten(name, rows, [length, ...rest]) {
  if (length !== undefined) {
    if (!Array.isArray(rows) || rows.length !== length) {
      throw new Error(`${name} is not an array of ${length}, as the first row is`);
    }
    return rows.flatMap((row, i) => flatten(`${name}[${i}]`, row, rest));
  }
  // JSON writes NaN as null. The server refuses a NaN wherever it would reach the answer.
  if (rows === null) return [NaN];
  if (typeof rows === "number" || typeof rows === "boolean") return [Number(rows)];
  throw new Error(`${name} is not a number`);
}

// A number or nested arrays, as a tensor of little-endian float32.
function toTensor(name, rows) {
  const shape = shapeOf(rows);
  const numbers = flatten(name, rows, shape);
  const data = Buffer.alloc(4 * numbers.length);
  numbers.forEach((number, i) => data.writeFloatLE(number, 4 * i));
  return { dtype: "DTYPE_FLOAT32", shape, data };
}

function fromTensor({ shape, data }) {
  let offset = 0;
  const read = ([length, ...rest]) =>
    length === undefined ? data.readFloatLE(4 * offset++) : Array.from({ length }, () => read(rest));
  return read(shape);
}

function toRequest({ masked_rewards, ...fields }) {
  const rollout = { autoreset: "AUTORESET_SAME_STEP" };
  for (const [name, rows] of Object.entries(fields)) {
    // Protobuf would drop an unknown key in silence.
    if (!FIELDS.includes(name)) throw new Error(`${name} is not one of ${FIELDS.join(", ")}`);
    rollout[name] = toTensor(name, rows);
  }
  const estimator = { gae: { gamma: 0.99, lam: 0.95 } };
  if (masked_rewards === undefined) return { rollout, estimator };
  rollout.masked_rewards = MASKED_REWARDS.get(masked_rewards);
  if (!rollout.masked_rewards) throw new Error('masked_rewards is neither "drop" nor "carry"');
  // Release 0.1.0 would ignore that field. It refuses a request whose rollout is in this one.
  return { strict_rollout: rollout, estimator };
}

// A server takes messages of 4 MiB by default, and a larger request in parts.
const PART_BYTES = (4 << 20) - 32;

function toMessages(request) {
  const bytes = AdvantageService.service.ComputeStream.requestSerialize(request);
  if (bytes.length <= PART_BYTES) return [request];
  return Array.from({ length: Math.ceil(bytes.length / PART_BYTES) }, (_, i) => ({
    part: { request_bytes: bytes.length, data: bytes.subarray(i * PART_BYTES, (i + 1) * PART_BYTES) },
  }));
}

const service = new AdvantageService(
  process.argv[2] ?? "localhost:50051",
  grpc.credentials.createInsecure(),
  { "grpc.max_receive_message_length": -1 }, // The default refuses answers over 4 MiB.
);
const call = service.computeStream();

// Answers come in the order of the requests. A refused rollout does not end the stream.
call.on("data", ({ result, error }) => {
  const answer = error
    ? { error }
    : { advantages: fromTensor(result.advantages), returns: fromTensor(result.returns) };
  console.log(JSON.stringify(answer));
});
// An actor that must outlive a replica would send the unanswered rollouts again on UNAVAILABLE.
call.on("error", (error) => {
  console.error(error.message);
  process.exit(1);
});
call.on("end", () => service.close());

// A line that cannot be read stops the input, so that answers and lines stay in step.
let lineNumber = 0;
try {
  for await (const line of createInterface({ input: process.stdin })) {
    lineNumber += 1;
    if (!line.trim()) continue;
    for (const message of toMessages(toRequest(JSON.parse(line)))) {
      if (!call.write(message)) await once(call, "drain");
    }
  }
} catch (error) {
  console.error(`line ${lineNumber}: ${error.message}`);
  process.exitCode = 1;
  process.stdin.destroy();
}
call.end();
