const PAGE = 65536;
const TYPES = {
  float32: Float32Array, float64: Float64Array, int32: Int32Array, int64: BigInt64Array,
  int16: Int16Array, uint8: Uint8Array, bool: Uint8Array,
};
const { inputs, outputs } = MODEL;
const arrays = [...inputs, ...outputs];
const isSequence = inputs.some((input) => input.per === "step");
const sequenceOutputs = outputs.filter((output) => output.per === "step");
const aligned = (address) => Math.ceil(address / 64) * 64;
for (const array of arrays) array.size = array.shape.reduce((a, b) => a * b, 1);

/**
 * The model, from the bytes of its .wasm file. By default that is fetched from beside this one.
 * If the model draws random numbers, a `seed` makes them repeatable.
 */
export async function load(bytes, { seed = Math.random() * 2 ** 32 } = {}) {
  if (bytes === undefined) {
    const response = await fetch(new URL(encodeURIComponent(MODEL.file), import.meta.url));
    if (!response.ok) throw new Error(`Can't fetch ${response.url}: status ${response.status}.`);
    bytes = await response.arrayBuffer();
  }
  // Such as an older copy from a browser's cache, whose weights and stack would lie elsewhere.
  if (bytes.byteLength !== MODEL.fileBytes) throw new Error(`These aren't the bytes of the ${MODEL.file} that came with this file.`);
  // Memory holds the weights, the stack, one stream's state, the counts that `process` writes,
  // and then a call's arrays and scratch.
  const stateAt = aligned(MODEL.stackTop);
  const memory = new WebAssembly.Memory({ initial: Math.ceil(stateAt / PAGE) });
  const { instance } = await WebAssembly.instantiate(bytes, {
    env: {
      __linear_memory: memory,
      __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stateAt),
      __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: MODEL.functions + 1 }),
    },
  });
  const native = (name) => instance.exports[`${MODEL.name}_${name}`];
  // A function that takes no seed ignores it. Adding the golden ratio keeps nearby seeds apart.
  const nextSeed = () => (seed = (seed + 0x9e3779b9) >>> 0);
  const stateBytes = native("state_bytes")?.() ?? 0;
  const writtenAt = aligned(stateAt + stateBytes);

  /** A function that runs `run` on arrays of the given numbers of rows. `take` copies an output. */
  function bind(run, rows, scratchBytes, take = (view) => view.slice()) {
    let end = aligned(writtenAt + 4 * outputs.length);
    const addresses = arrays.map(({ dtype, size }, n) => {
      const address = end;
      end = aligned(end + rows[n] * size * TYPES[dtype].BYTES_PER_ELEMENT);
      return address;
    });
    if (end + scratchBytes > 2 ** 31) throw new RangeError("This needs over 2 GiB. Use fewer rows in a call.");
    const missing = end + scratchBytes - memory.buffer.byteLength;
    if (missing > 0) memory.grow(Math.ceil(missing / PAGE));
    let views;
    return (values) => {
      if (!views?.[0].length) { // Growing the memory empties the views of it.
        views = arrays.map(({ dtype, size }, n) => new TYPES[dtype](memory.buffer, addresses[n], rows[n] * size));
      }
      values.forEach((value, n) => {
        if (value.length !== views[n].length) {
          throw new RangeError(`${inputs[n].name} must have ${views[n].length} values, not ${value.length}.`);
        }
        views[n].set(inputs[n].dtype === "int64" ? Array.from(value, BigInt) : value);
      });
      if (run(addresses, end)) throw new RangeError("An id is out of range.");
      if (outputs.length === 1) return take(views[inputs.length], 0);
      return Object.fromEntries(outputs.map(({ name }, n) => [name, take(views[inputs.length + n], n)]));
    };
  }

  /** The outputs for `rows` samples, or for one sequence of `rows` steps. */
  function predict(x, rows) {
    const values = inOrder(x);
    rows = rowsOf(values, rows);
    const samples = isSequence ? 1 : rows;
    const counts = arrays.map(({ per, numbered }) =>
      per === "call" ? 1 : per === "sample" ? samples : samples * (native(`${numbered}_rows`)?.(rows) ?? rows));
    const scratchBytes = MODEL.scratch.fixed + MODEL.scratch.per_row * rows;
    return bind((at, scratch) => native("predict")(...at, rows, scratch, nextSeed()), counts, scratchBytes)(values);
  }

  // Only the stream that ran last has its state in memory, so a dropped one leaves nothing to free.
  let resident = null;
  function activate(stream) {
    if (resident === stream) return;
    const state = new Uint8Array(memory.buffer, stateAt, stateBytes);
    resident?.saved.set(state);
    state.set(stream.saved);
    resident = stream;
  }

  /** The steps of an output that the last block completed, or the whole of a summary. */
  function completed(view, n) {
    if (outputs[n].per !== "step") return view.slice();
    const place = writtenAt + 4 * sequenceOutputs.indexOf(outputs[n]);
    return view.slice(0, new DataView(memory.buffer).getUint32(place, true) * outputs[n].size);
  }

  function bindBlock(rows) {
    const run = native("process");
    const counts = arrays.map(({ per, numbered }) => (per === "step" ? native(`process_${numbered}_rows`)?.(rows) ?? rows : 1));
    const scratchBytes = MODEL.processScratch.fixed + MODEL.processScratch.per_row * rows;
    return bind((at, scratch) => run(...at, rows, writtenAt, stateAt, scratch, nextSeed()), counts, scratchBytes, completed);
  }

  /** A new stream, at the start of a sequence. */
  function stream() {
    if (MODEL.whyNoStreaming) throw new Error(MODEL.whyNoStreaming);
    const own = { saved: new Uint8Array(stateBytes) };
    const run = native("step");
    const step = run && bind((at, scratch) => run(...at, stateAt, scratch, nextSeed()), arrays.map(() => 1), native("step_scratch_bytes")());
    let block = null; // Blocks are usually all of one size, so the last one's binding is kept.
    const made = {
      latency: native("latency")(),
      process(x) {
        const values = inOrder(x), rows = rowsOf(values);
        if (block?.rows !== rows) block = { rows, run: bindBlock(rows) };
        activate(own);
        return block.run(values);
      },
      step(x) {
        if (!step) throw new Error("For this model, one step in isn't one step out. Use process.");
        activate(own);
        return step(inOrder(x));
      },
      reset() {
        activate(own);
        native("reset")(stateAt);
      },
    };
    made.reset();
    return made;
  }

  return { predict, stream, inputs, outputs };
}

/** The number of samples or steps in the inputs, unless it is given. */
function rowsOf(values, rows) {
  const first = isSequence ? inputs.findIndex((input) => input.per === "step") : 0;
  rows ??= values[first].length / inputs[first].size;
  if (!Number.isInteger(rows) || rows < 0) {
    throw new RangeError(`Expected whole rows of ${inputs[first].size} values, not ${rows} rows.`);
  }
  return rows;
}

/** One flat array for each input, from one array or an object of them by name. */
function inOrder(x) {
  const alone = inputs.length === 1 && (x?.length !== undefined || typeof x !== "object");
  return inputs.map(({ name }) => {
    const value = alone ? x : x?.[name];
    if (typeof value === "number") return [value];
    if (ArrayBuffer.isView(value) || (Array.isArray(value) && typeof value[0] !== "object")) return value;
    throw new TypeError(`${name} must be a typed array, or a flat array of numbers.`);
  });
}
