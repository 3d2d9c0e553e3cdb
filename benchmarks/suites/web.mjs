// Run by web.py, in the folder with the models. Prints each round's seconds for a call, on both sides.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const ROUNDS = 15, WARM_UP_ROUNDS = 8;
ort.env.wasm.numThreads = 1;

const open = async (name) => [
  await (await import(`./${name}.mjs`)).load(readFileSync(`${name}.wasm`)),
  await ort.InferenceSession.create(readFileSync(`${name}.onnx`)),
];
const signal = (size) => Float32Array.from({ length: size }, (_, n) => Math.sin(n * n));

/** The sides take turns, and are timed by CPU time once V8 has optimised them. */
async function rounds(calls, ...sides) {
  const timed = [];
  for (let round = 0; round < WARM_UP_ROUNDS + ROUNDS; round++) {
    timed.push([]);
    for (const side of sides) {
      const start = process.cpuUsage();
      for (let call = 0; call < calls; call++) await side();
      const { user, system } = process.cpuUsage(start);
      timed.at(-1).push((user + system) / 1e6 / calls);
    }
  }
  return timed.slice(WARM_UP_ROUNDS);
}

async function cnn() {
  const [net, session] = await open("cnn"), x = signal(490);
  const feed = { x: new ort.Tensor(x, [1, 1, 49, 10]) }, expected = (await session.run(feed)).y.data;
  net.predict(x).forEach((y, n) => assert(Math.abs(y - expected[n]) < 1e-4));
  return rounds(150, () => net.predict(x), () => session.run(feed));
}

async function gru() {
  const [net, session] = await open("gru"), x = signal(26), stream = net.stream();
  const feed = { x: new ort.Tensor(x, [1, 1, 26]), h: new ort.Tensor(new Float32Array(64), [1, 1, 64]) };
  return rounds(3000, () => stream.step(x), async () => { feed.h = (await session.run(feed)).next; });
}

console.log(JSON.stringify({ cnn: await cnn(), gru: await gru() }));
