// Text to copy: a find as curl and as Python.

import { serviceUrl } from "../api.js";
import { h } from "../dom.js";
import { panel } from "./frame.js";
import { isCpu } from "./labels.js";

const COPIED_MS = 1500;
const LONG_CHARS = 5000;
const SPAN = "1 + sum((n - 1) * s for n, s in zip(slot.lengths, slot.strides))";
const ON_CPU = {
  imports: "import numpy as np",
  call: `
# Zeros stand in for your own tensors.
tensors = {}
for name, slot in found.invoker.tensors.items():
    span = ${SPAN}
    flat = np.zeros(span, slot.dtype.numpy)
    strides = [s * flat.itemsize for s in slot.strides]
    tensors[name] = np.ndarray(slot.lengths, flat.dtype, flat, 0, strides)
found.invoker(**tensors)`,
};
const ON_GPU = {
  imports: "import torch",
  call: `
if torch.cuda.is_available():
    # Zeros stand in for your own tensors.
    tensors = {}
    for name, slot in found.invoker.tensors.items():
        span = ${SPAN}
        dtype = getattr(torch, slot.dtype.numpy.name)
        flat = torch.zeros(span, dtype=dtype, device="cuda")
        tensors[name] = flat.as_strided(slot.lengths, slot.strides)
    found.invoker(**tensors)
else:
    print("Not launched: this machine has no GPU.")`,
};

export function snippet(title, text) {
  // A browser would break a line between a flag's hyphen and its letter.
  const pieces = text.length < LONG_CHARS ? text.split(/(?<= )(--?\w+ \w+)/) : [text];
  const code = h("pre", pieces.map((piece, index) => (index % 2 ? h("span.nowrap", piece) : piece)));
  const copy = async ({ currentTarget: button }) => {
    // A page that another machine serves over plain HTTP has no clipboard, but can still select the text.
    getSelection().selectAllChildren(code);
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    button.textContent = copied ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  };
  const button = h("button.quiet", { type: "button", "aria-label": `Copy ${title}`, onclick: copy }, "Copy");
  return h("div.snippet", h("h3", title), button, code);
}

export const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** `request` is the body of a find, which `device` answers. The token itself is never shown. */
export function requestPanel(request, device, access) {
  const note = access.needs_token && "set HIPFIND_TOKEN to your token first";
  return panel({ title: "Ask for it", note }, snippet("curl", curl(request, access)), snippet("Python", python(request, device)));
}

function curl(request, access) {
  const authorization = access.needs_token ? ' -H "Authorization: Bearer $HIPFIND_TOKEN"' : "";
  return `curl ${quoted(`${serviceUrl()}/v1/find`)}${authorization} \\\n  -d ${quoted(JSON.stringify(request))}`;
}

function python({ problem, ...terms }, device) {
  const literal = (value) => (value === true ? "True" : JSON.stringify(value));
  const given = Object.entries(terms).filter(([, value]) => value !== undefined);
  const launch = terms.library === "miopen" ? null : isCpu(device) ? ON_CPU : ON_GPU;
  return [
    ...(launch ? [launch.imports] : []),
    "from hipfind.client import Client\n",
    `found = Client(${literal(serviceUrl())}).find(`,
    `    ${literal(problem)},`,
    ...given.map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    "print(found.winner.solver, found.winner.time_us)",
    ...(launch ? [launch.call] : []),
  ].join("\n");
}
