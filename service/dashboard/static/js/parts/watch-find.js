// A find, with a line of progress while it measures.

import { CallError } from "../api.js";
import { fill, h } from "../dom.js";
import { counted } from "../format.js";
import { timeOn } from "./labels.js";

export function progressText(trials, device) {
  const best = Math.min(...trials.map((it) => it.time_us ?? Infinity));
  return [`Measuring: ${counted(trials.length, "trial")}`, best < Infinity && [", best so far ", timeOn(device, best)]];
}

/** Resolves to the answer. `device` is the id of the one that measures. */
export async function watchFind(api, request, device, outlet) {
  const status = h("p.notice.tone-info", { role: "status" }, "Finding… A new problem is compiled and measured first.");
  fill(outlet, status);
  const trials = new Map();
  for await (const [name, data] of api.events("find/watch", request)) {
    if (name === "answer") return data;
    if (name === "error") throw new CallError(data.status, data.detail);
    trials.set(JSON.stringify([data.solver, data.config]), data);
    fill(status, progressText([...trials.values()], device));
  }
  throw new CallError(0, "the service stopped before it had answered");
}
