// Streams rollouts to advantaged and prints each answer as a line of JSON.
// Usage: node client.js [TARGET] < rollouts.jsonl
import { once } from "node:events";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const schema = new URL("../../proto/advantaged/v1/advantage.proto", import.meta.url);
const definition = loadSync(fileURLToPath(schema), { enums: String, arrays: true });
const { AdvantageService } = grpc.loadPackageDefinition(definition).advantaged.v1;

const shapeOf = (rows) => (Array.isArray(rows) ? [rows.length, ...shapeOf(rows[0])] : []);

// A number or nested arrays, as a tensor of little-endian float32.
function toTensor(rows) {
  if (rows === undefined) return undefined;
  const numbers = [rows].flat(Infinity);
  const data = Buffer.alloc(4 * numbers.length);
  numbers.forEach((number, i) => data.writeFloatLE(Number(number), 4 * i));
  return { dtype: "DTYPE_FLOAT32", shape: shapeOf(rows), data };
}

function fromTensor({ shape, data }) {
  let offset = 0;
  const read = ([length, ...rest]) =>
    length === undefined ? data.readFloatLE(4 * offset++) : Array.from({ length }, () => read(rest));
  return read(shape);
}

function toRequest({ rewards, values, last_values, terminated }) {
  return {
    rollout: {
      rewards: toTensor(rewards),
      values: toTensor(values),
      lastValues: toTensor(last_values),
      terminated: toTensor(terminated),
      autoreset: "AUTORESET_SAME_STEP",
    },
    estimator: { gae: { gamma: 0.99, lam: 0.95 } },
  };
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

for await (const line of createInterface({ input: process.stdin })) {
  if (line.trim() && !call.write(toRequest(JSON.parse(line)))) await once(call, "drain");
}
call.end();
