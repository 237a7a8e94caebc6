// A network config, or a family's key, in words.
// Two problems never get the same ones, and a search for any of them finds the problem.

import { words } from "../format.js";

const TENSORS = ["x", "w", "y", "dy", "dx"];
/** For a field with a number for each axis: its name in a label, and the number that goes unsaid. */
const SIZES = { window: ["window"], strides: ["stride", "1"], pads: ["pad", "0"], dilations: ["dilation", "1"], groups: ["groups", "1"] };
const SWITCHES = {
  saved: "saved statistics",
  running: "running statistics",
  ...Object.fromEntries(["transposed", "adaptive", "clamped", "shifted", "scale", "bias", "residual", "indices", "propagate_nan"].map((name) => [name, words(name)])),
};
/** Fields whose value speaks for itself, and the value that goes unsaid. */
const CHOICES = { mode: "spatial", op: null, activation: "none", math: "exact" };
const STEP_LISTS = ["loads", "stores"];
const STEP_SWITCH = /\.(relu|variance|ceil_mode)=([01])/g;
/** Types that go unsaid while they are the usual one for sums. */
const SUM_TYPES = ["scale_type", "compute"];

/** Null for an imported key that is no valid problem. `type` is that of x, with its layout. */
export function describe(networkConfig) {
  const [head, ...rest] = networkConfig.split(/-(?=[a-z_]+:)/);
  if (!rest.length) return null;
  const [operation, direction] = head.split("-");
  const fields = Object.fromEntries(rest.map((part) => part.split(/:(.*)/s, 2)));
  const tensors = Object.fromEntries(TENSORS.filter((name) => fields[name]).map((name) => [name, tensorOf(fields[name])]));
  const { x, w, y } = tensors;
  if (!x) return null;
  const showsOutput = operation === "reduce" || fields.transposed || fields.adaptive || (fields.window && !hasUsualOutput(x, y, fields));
  const others = Object.entries(fields).filter(([name]) => !TENSORS.includes(name));
  // A stride says more about a convolution than its padding does.
  const [pads, strides] = ["pads", "strides"].map((name) => others.findIndex(([each]) => each === name));
  if (pads >= 0 && strides >= 0) [others[pads], others[strides]] = [others[strides], others[pads]];
  return {
    operation,
    direction,
    shape: times(x.lengths) + (w ? ` ${operation === "linear" ? "·" : "∗"} ${times(w.lengths)}` : "") + (showsOutput ? ` → ${times(y.lengths)}` : ""),
    options: [...others.map(([name, value]) => option(name, value, fields, x)), ...Object.entries(tensors).map((entry) => oddity(...entry, x))].filter(Boolean),
    steps: Object.fromEntries(STEP_LISTS.filter((name) => fields[name]).map((name) => [name, stepTitles(fields[name])])),
    type: [x.dtype, x.layout].filter(Boolean).join(" "),
  };
}

/** A family's open lengths stay as they are. */
const numbers = (text) => text.split("x").map((each) => (each === "*" ? each : Number(each)));
const times = (values) => values.join("×");

function stepTitles(list) {
  const switched = list.replace(STEP_SWITCH, (_, name, value) => ` ${value === "1" ? "with" : "without"} ${name}`);
  return words(switched.replace(/[.=]/g, " ").replace(/(?<=\d)x(?=\d)/g, "×")).replaceAll(",", ", ");
}

function tensorOf(text) {
  const parts = text.split(":");
  const order = parts.length > 2 ? parts[1] : "";
  const isNamed = /^[A-Z]+$/.test(order);
  // Where a problem has strides, its family has the order of the axes.
  const spacing = order.startsWith("order") ? `in axis order ${order.slice("order".length)}` : `strided ${times(numbers(order))}`;
  return { lengths: numbers(parts[0]), dtype: parts.at(-1), layout: isNamed ? order : null, spacing: order && !isNamed ? spacing : null };
}

/** A field that is not known here is given with its name, so a new one cannot make two labels alike. */
function option(name, value, fields, x) {
  if (name in SIZES) {
    const [label, usual] = SIZES[name];
    const sizes = value.split("x");
    const text = new Set(sizes).size === 1 && name !== "window" ? sizes[0] : times(sizes);
    return text !== usual && `${label} ${text}`;
  }
  if (STEP_LISTS.includes(name)) return `${name} (${stepTitles(value)})`;
  if (name in SWITCHES) return value === "1" && SWITCHES[name];
  if (name in CHOICES) return value !== CHOICES[name] && words(value);
  if (SUM_TYPES.includes(name) && value === (x.dtype === "fp64" ? "fp64" : "fp32")) return null;
  if (name === "index_type") return `${value} ${fields.index_mode} indices`;
  return name !== "index_mode" && `${words(name)} ${value}`;
}

/** How a tensor differs from what the type and layout of x lead one to expect. */
function oddity(name, { lengths, dtype, layout, spacing }, x) {
  // With one channel or one pixel, channels last is the same as channels first, and is written as that.
  const fitsBoth = layout?.startsWith("NC") && (lengths[1] === 1 || lengths.slice(2).every((length) => length === 1));
  const isUsual = layout === x.layout || (fitsBoth && /^N.*C$/.test(x.layout));
  const traits = [spacing ?? (!isUsual && layout), dtype !== x.dtype && dtype].filter(Boolean);
  return traits.length > 0 && [name, ...traits].join(" ");
}

/** Pooling's padding mode shows only in the lengths of y. */
function hasUsualOutput(x, y, fields) {
  const [window, pads, strides] = [fields.window, fields.pads, fields.strides].map(numbers);
  return window.every((taps, axis) => x.lengths[axis + 2] === "*" || y.lengths[axis + 2] === Math.floor((x.lengths[axis + 2] + 2 * pads[axis] - taps) / strides[axis]) + 1);
}
