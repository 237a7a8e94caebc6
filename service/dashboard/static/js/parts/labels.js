// How problems, solvers, configs and times are written, wherever they appear.

import { link } from "../address.js";
import { h, joined } from "../dom.js";
import { ago, date, duration, words } from "../format.js";
import { describe } from "./describe.js";
import { notice, tag } from "./frame.js";

const DIRECTIONS = { forward: "fwd", backward: "bwd", backward_data: "bwd data", backward_weights: "bwd weights" };

export const isCpu = (device) => /^cpu\b/.test(device);
export const libraryName = (library) => (library === "miopen" ? "MIOpen" : library);
export const shortDirection = (direction) => DIRECTIONS[direction] ?? words(direction);

/** With `brief`, it leaves out what a list has columns for. */
export function problemLink({ network_config, device, library, version }, { brief = false } = {}) {
  const attributes = { href: link("problem", { problem: network_config, device, library, version }), title: network_config };
  const parts = describe(network_config);
  return parts ? h("a.problem", attributes, label(parts, brief)) : h("a.mono", attributes, network_config);
}

export function familyLabel(key) {
  const parts = describe(key);
  return h("span.problem", { title: key }, parts ? label(parts, false) : key);
}

function label(parts, brief) {
  const aside = (...texts) => h("span.muted", { class: brief && "narrow-only" }, texts.filter(Boolean).join(" "));
  const content = [
    aside(parts.operation, shortDirection(parts.direction)),
    h("span.shape", parts.shape),
    parts.options.length > 0 && h("span", parts.options.join(", ")),
    aside(parts.type),
  ];
  return joined(content, " ");
}

export const solverName = (solver) => (solver ? h("span.solver", { title: solver }, h("bdi", solver)) : "–");

export function configText(config) {
  if (typeof config === "string") return h("span.config", config);
  const entries = Object.entries(config ?? {}).map(([name, value]) => h("span.nowrap", `${name}=`, h("b", String(value))));
  return h("span.config", joined(entries, " "));
}

/** Every time goes through here, so that one from the cpu device always says so. */
export function timeOn(device, us) {
  return [us != null && isCpu(device) && [tag("cpu", "cpu", "Timed on the cpu device, not on a GPU"), " "], duration(us)];
}

export function cpuNotice(...devices) {
  const text = "The kernels ran on the processor, which shows that they are right. It says nothing about their speed on a GPU.";
  return devices.some(isCpu) && notice("cpu", "cpu timing, not a GPU measurement.", text);
}

export const when = (unix) => h("span.nowrap.muted", { title: date(unix) }, ago(unix));
