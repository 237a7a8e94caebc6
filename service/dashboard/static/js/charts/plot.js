// The axes and marks that all plots share.

import { fill, h, svg } from "../dom.js";

const MARGIN = { top: 8, right: 10, bottom: 36, left: 54 };
const PIXELS_PER_TICK = { x: 64, y: 30 };

/** An axis: `place` maps a value to between 0 and 1, and `ticks(most)` gives round values. */
export function logAxis(values, format, room = 1.15) {
  const [low, high] = [Math.log10(Math.min(...values) / room), Math.log10(Math.max(...values) * room)];
  const axis = { format, low: 10 ** low, high: 10 ** high, place: (value) => (Math.log10(value) - low) / (high - low) };
  axis.ticks = (most) => {
    const decades = range(Math.floor(low), Math.ceil(high), 1);
    const inside = (steps) =>
      decades.flatMap((power) => steps.map((step) => step * 10 ** power)).filter((it) => it >= axis.low && it <= axis.high);
    if (high - low < 0.7) return roundValues(axis.low, axis.high, most);
    const ticks = [inside([1, 2, 5]), inside([1, 3])].find((it) => it.length <= most) ?? inside([1]);
    return ticks.filter((_, index) => index % Math.ceil(ticks.length / most) === 0);
  };
  return axis;
}

/** For whole numbers from 0. `unit` is what its ticks are round multiples of. */
export function linearAxis(high, format, unit = 1) {
  const [low, span] = [-0.04 * high, 1.08 * high];
  const ticks = (most) => roundValues(0, high / unit, most).map((it) => it * unit).filter(Number.isInteger);
  return { format, ticks, place: (value) => (value - low) / span };
}

/** Draws `marks(x, y)`, whose arguments map values to pixels, and again whenever the width changes. */
export function plot({ label, xAxis, yAxis, xTitle, marks }, ...caption) {
  const box = h("div.plot");
  const draw = ({ width, height }) => {
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    const x = (value) => left + xAxis.place(value) * (right - left);
    const y = (value) => bottom - yAxis.place(value) * (bottom - top);
    const across = yAxis.ticks((bottom - top) / PIXELS_PER_TICK.y).map((value) => [
      svg("line.rule", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, yAxis.format(value)),
    ]);
    const along = xAxis.ticks((right - left) / PIXELS_PER_TICK.x).map((value) => [
      svg("line.rule", { x1: x(value), x2: x(value), y1: top, y2: bottom }),
      svg("text", { x: x(value), y: bottom + 15, "text-anchor": "middle" }, xAxis.format(value)),
    ]);
    const title = svg("text", { x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, xTitle);
    fill(box, svg("svg", { width, height, role: "img", "aria-label": label }, across, along, title, marks(x, y)));
  };
  new ResizeObserver(([{ contentRect }]) => contentRect.width && draw(contentRect)).observe(box);
  return h("figure", box, h("figcaption", caption));
}

export function dot(cx, cy, colour, title, faint = false) {
  return svg("circle.dot", { cx, cy, r: faint ? 3 : 5, class: faint && "faint", style: { "--series": colour } }, svg("title", title));
}

function roundValues(low, high, most) {
  const least = (high - low) / Math.max(most, 2);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map((it) => it * power).find((it) => it >= least);
  return range(Math.ceil(low / step), Math.floor(high / step), step);
}

function range(first, last, step) {
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}
