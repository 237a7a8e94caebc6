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
