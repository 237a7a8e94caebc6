// A problem's solvers under the highest rates that were measured on its device.

import { link } from "../address.js";
import { h, joined, svg } from "../dom.js";
import { amount, percent, rate, round } from "../format.js";
import { dot, logAxis, plot } from "./plot.js";

/** At least one of the result's ceilings must be known. */
export function roofline(result, colours) {
  const { flops: compute, bytes: memory } = result.ceilings;
  const intensity = result.flops / result.traffic_bytes;
  const roof = (at) => Math.min(compute?.rate ?? Infinity, memory ? memory.rate * at : Infinity);
  const achieved = (candidate) => (result.flops / candidate.time_us) * 1e6;
  const ridge = compute && memory ? compute.rate / memory.rate : intensity;
  const xAxis = logAxis([intensity, ridge], round, 8);
  const heights = [...result.candidates.map(achieved), roof(xAxis.low), roof(xAxis.high)];
  const yAxis = logAxis(heights, (value) => amount(value, ""), 1.7);

  const marks = (x, y) => {
    const point = (at) => `${x(at)},${y(roof(at))}`;
    const edge = (from, to, ceiling) => svg("path.line", { d: `M${point(from)}L${point(to)}`, class: !ceiling.probed && "provisional" });
    const text = (at, height, anchor, content) => svg("text.label", { x: at, y: height, "text-anchor": anchor }, content);
    const mark = (it) => dot(x(intensity), y(achieved(it)), colours(it.solver), `${it.solver}: ${rate(result.flops, it.time_us, "FLOP")}`);
    return [
      svg("path.area", { d: `M${point(xAxis.low)}L${point(ridge)}L${point(xAxis.high)}V${y(yAxis.low)}H${x(xAxis.low)}Z` }),
      memory && edge(xAxis.low, compute ? ridge : xAxis.high, memory),
      compute && edge(memory ? ridge : xAxis.low, xAxis.high, compute),
      memory && text(x(xAxis.low) + 22, y(roof(xAxis.low)) + 5, "start", amount(memory.rate, "B/s")),
      compute && text(x(xAxis.high), y(compute.rate) - 6, "end", amount(compute.rate, "FLOP/s")),
      result.candidates.toReversed().map(mark),
    ];
  };
  return plot({ label: "Roofline", xAxis, yAxis, xTitle: "FLOP per byte", marks }, caption(result, achieved(result.candidates[0]) / roof(intensity)));
}

function caption({ ceilings, device, network_config }, share) {
  const known = [["arithmetic", ceilings.flops], ["memory", ceilings.bytes]].filter(([, ceiling]) => ceiling);
  const sources = known.map(([name, it]) => h("a", { href: link("problem", { problem: it.network_config, device }) }, name));
  const own = known.filter(([, ceiling]) => ceiling.network_config === network_config).map(([name]) => name);
  const standing = known.length < 2 ? "Only one side of the roof is known. " : share < 0.999 && `It reaches ${percent(share)} of the roof. `;
  return [
    own.length > 0 && `This result sets ${own.length === 2 ? "both roofs" : `the ${own[0]} roof`}. `,
    standing,
    "The roof is the best ",
    joined(sources, " and "),
    ` rate${known.length === 2 ? "s" : ""} measured on this device, not its peak.`,
    known.some(([, ceiling]) => !ceiling.probed) && " Dashed: no probe has run, so it may be far higher.",
  ];
}
