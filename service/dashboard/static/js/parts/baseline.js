// The gain over PyTorch's own operation.

import { h, joined } from "../dom.js";
import { ratio, sentence } from "../format.js";
import { notice } from "./frame.js";
import { timeOn } from "./labels.js";

export const TIME_PYTORCH = "Time PyTorch";
const CLEAR_GAIN = 1.05;

/** How many times as fast as the other time a winner is. */
export function gain(otherUs, winnerUs) {
  const value = otherUs / winnerUs;
  const tone = otherUs && winnerUs && (value > CLEAR_GAIN ? "good" : value < 1 / CLEAR_GAIN && "bad");
  return h("span", { class: tone || null }, ratio(value));
}

/** `baseline` may be missing, and then `button` offers to measure it. */
export function baselineNotice(baseline, winner, device, button) {
  if (!baseline?.time_us) {
    const text = baseline?.reason ? `There is no time for PyTorch: ${baseline.reason}` : "PyTorch's own operation has not been timed on this problem";
    return h("div.row.apart.baseline", h("span.muted", sentence(text)), !baseline?.version && button);
  }
  const { time_us, bare_time_us, version, library } = baseline;
  const isFaster = winner.time_us <= time_us;
  const lead = isFaster ? `${ratio(time_us / winner.time_us)} as fast as PyTorch.` : `PyTorch is ${ratio(winner.time_us / time_us)} as fast.`;
  const bare = bare_time_us && [", or ", timeOn(device, bare_time_us), " without the element-wise steps"];
  const box = notice(isFaster ? "good" : "warn", lead, joined([`PyTorch ${version}`, library], " with "), " takes ", timeOn(device, time_us), bare, ".");
  box.classList.add("baseline");
  return box;
}
