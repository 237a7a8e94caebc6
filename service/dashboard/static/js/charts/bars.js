// Bars, and the colours that tell solvers apart.

import { h } from "../dom.js";

const SERIES = 7;

/** A function from a name to its colour. Names past the palette, and unknown ones, share a grey. */
export function palette(names) {
  const order = [...new Set(names)].slice(0, SERIES);
  return (name) => `var(--series-${order.includes(name) ? order.indexOf(name) : "rest"})`;
}

const width = (share) => `${Math.min(Math.max(share, 0), 1) * 100}%`;

/** `share` and `spread` are parts of the full width. A bar past it fades out. */
export function bar(share, colour, spread = 0) {
  const clipped = share > 1;
  return h(
    "span.track",
    { "aria-hidden": "true", style: { "--series": colour } },
    h("span.fill", { class: clipped && "clipped", style: { width: width(share) } }),
    spread > 0 && !clipped && h("span.spread", { style: { left: width(share - spread / 2), width: width(spread) } }),
  );
}

export function progressBar(share, tone = "info") {
  const attributes = { role: "progressbar", "aria-label": "Progress", "aria-valuenow": Math.round(share * 100) };
  return h(`span.track.whole.tone-${tone}`, attributes, h("span.fill", { style: { width: width(share), "--series": "var(--tone)" } }));
}

/** One bar of several parts, each as { size, colour, title }. */
export function shares(parts) {
  const part = ({ size, colour, title }) => h("span", { title, style: { flex: `${size} 0 0`, "--series": colour } });
  return h("div.shares", { "aria-hidden": "true" }, parts.filter(({ size }) => size > 0).map(part));
}

export const swatch = (colour) => h("span.swatch", { style: { "--series": colour } });

/** A bar from the middle: to the left for a shorter time, to the right for a longer one. Its ends are 10 times either way. */
export function changeBar(ratio) {
  const reach = Math.min(Math.abs(Math.log10(ratio)), 1) / 2;
  const style = { left: width(ratio < 1 ? 0.5 - reach : 0.5), width: width(reach), "--series": `var(--${ratio < 1 ? "good" : "bad"})` };
  return h("span.track.centred", { "aria-hidden": "true" }, h("span.fill", { style }));
}
