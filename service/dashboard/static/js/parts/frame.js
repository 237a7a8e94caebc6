// What pages are made of: headings, panels, figures and notices.

import { h } from "../dom.js";
import { sentence } from "../format.js";

const ADVICE = new Map([
  [0, "Check that hipfind serve is still running, then try again."],
  [401, "Reload the page to sign in again."],
  [429, "Wait for queued work to end, or cancel a job."],
]);

export function heading(title, subtitle, ...actions) {
  return h("div.heading", h("div", h("h1", title), subtitle && h("p.muted", subtitle)), h("div.row", actions));
}

/** `head` is a title, or { title, note, actions }, or null. */
export function panel(head, ...content) {
  const { title, note, actions } = typeof head === "string" ? { title: head } : (head ?? {});
  const header = title && h("header", h("h2", title), note && h("span.muted", note), actions && h("div.row", actions));
  return h("section.panel", { "aria-label": title }, header, content);
}

/** Headline numbers, each as [label, value, remark]. */
export function figures(...entries) {
  const figure = ([label, value, remark]) => h("div", h("dt", label), h("dd", value), remark && h("dd", remark));
  return h("dl.figures", entries.filter(Boolean).map(figure));
}

/** Each entry is [label, value], and is left out if it has no value. */
export function facts(...entries) {
  return h("dl.facts", entries.filter((entry) => entry?.[1]).map(([label, value]) => [h("dt", label), h("dd", value)]));
}

export const empty = (...content) => h("p.empty", content);
export const tag = (text, tone, title) => h("span.tag", { class: tone && `tone-${tone}`, title }, text);

export function notice(tone, lead, ...content) {
  return h(`p.notice.tone-${tone}`, { role: tone === "bad" && "alert" }, lead && [h("strong", lead), " "], content);
}

export function errorNotice(error) {
  if (error.name === "AbortError") return null;
  // A fault of the page itself belongs in the console too.
  if (error.status === undefined) console.error(error);
  return notice("bad", null, sentence(error.message), " ", ADVICE.get(error.status));
}
