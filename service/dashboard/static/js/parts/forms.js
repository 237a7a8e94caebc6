// Fields, and buttons that start work.

import { fill, h } from "../dom.js";
import { errorNotice } from "./frame.js";

export const EFFORTS = [
  ["find", "find: a few configs"],
  ["tune", "tune: a search"],
  ["exhaustive", "exhaustive: every config"],
];
export const LIBRARIES = [
  ["hipfind", "hipfind"],
  ["miopen", "MIOpen (imported)"],
];
const READ_ONLY = "This needs a read-write token.";

export const field = (label, control) => h("div.field", h("label", { for: control.id }, label), control);
export const input = (name, attributes) => h("input", { id: name, name, autocomplete: "off", spellcheck: "false", ...attributes });
export const textArea = (name, text, attributes) => h("textarea", { id: name, name, spellcheck: "false", ...attributes }, text);
export const checkbox = (name, label, checked) => h("label.check", input(name, { type: "checkbox", checked }), label);

/** Each option is a value or [value, label]. A chosen value that is not among them is added. */
export function select(name, options, chosen, attributes) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (chosen && !pairs.some(([value]) => value === chosen)) pairs.push([chosen, chosen]);
  const entries = pairs.map(([value, label]) => h("option", { value, selected: value === chosen }, label));
  return h("select", { id: name, name, ...attributes }, entries);
}

export function form(onsubmit, ...content) {
  const submit = (event) => {
    event.preventDefault();
    onsubmit(valuesOf(event.target), event);
  };
  return h("form", { onsubmit: submit }, content);
}

/** The fields that are filled in, by name. */
export const valuesOf = (element) => Object.fromEntries([...new FormData(element)].filter(([, value]) => value !== ""));

/** Runs a button's work, but not twice at once, and puts a failure into `outlet`. The button keeps the focus. */
export async function attempt(button, outlet, work) {
  if (button.ariaDisabled === "true") return;
  button.ariaDisabled = "true";
  fill(outlet);
  try {
    await work();
  } catch (error) {
    fill(outlet, errorNotice(error));
  } finally {
    button.ariaDisabled = null;
  }
}

/** A button that changes something. `obstacle` says why it cannot, if it cannot. */
export function action(label, { access, outlet, obstacle, ...attributes }, work) {
  const reason = access.may_write ? obstacle : READ_ONLY;
  // The second half of a double click, or a key that is held, may land on a button that has taken this one's place.
  const onclick = (event) => event.detail < 2 && attempt(event.currentTarget, outlet, work);
  const onkeydown = (event) => event.repeat && event.key === "Enter" && event.preventDefault();
  return h("button", { type: "button", disabled: Boolean(reason), title: reason, onclick, onkeydown, ...attributes }, label);
}
