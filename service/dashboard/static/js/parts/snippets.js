// Text to copy: a find as curl and as Python.

import { serviceUrl } from "../api.js";
import { h } from "../dom.js";
import { panel } from "./frame.js";

const COPIED_MS = 1500;
const LONG_CHARS = 5000;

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

/** `request` is the body of a find. The token itself is never shown. */
export function requestPanel(request, invoker, access) {
  return panel("Ask for it", snippet("curl", curl(request, access)), snippet("Python", python(request, invoker)));
}

function curl(request, access) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const authorization = access.needs_token ? ' -H "Authorization: Bearer $HIPFIND_TOKEN"' : "";
  return `curl ${quoted(`${serviceUrl()}/v1/find`)}${authorization} \\\n  -d ${quoted(JSON.stringify(request))}`;
}

function python({ problem, ...terms }, invoker) {
  const literal = (value) => (value === true ? "True" : JSON.stringify(value));
  const given = Object.entries(terms).filter(([, value]) => value !== undefined);
  const tensors = Object.keys(invoker?.tensors ?? {}).map((name) => `${name}=${name}`);
  return [
    "from hipfind.client import Client\n",
    `found = Client(${literal(serviceUrl())}).find(`,
    `    ${literal(problem)},`,
    ...given.map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    invoker ? `found.invoker(${tensors.join(", ")})` : "print(found.winner.solver, found.winner.time_us)",
  ].join("\n");
}
