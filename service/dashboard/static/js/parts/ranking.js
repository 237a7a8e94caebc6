// An answer's solvers: those that were ranked, and those that were not.

import { bar } from "../charts/bars.js";
import { h } from "../dom.js";
import { bytes, duration, error, percent, ratio } from "../format.js";
import { panel, tag } from "./frame.js";
import { configText, solverName, timeOn } from "./labels.js";
import { table } from "./table.js";

/** A bar is cut off at this many times the winner's, so that one naive solver does not flatten all the others. */
const LONGEST_BAR = 6;
const SHORT_REASON_CHARS = 200;

/** `colours` gives each solver's. Candidates without a time get no bar. */
export function rankingTable(candidates, device, colours) {
  const best = candidates[0].time_us;
  const ends = candidates.map((each) => (each.time_us ?? 0) + (each.spread_us ?? 0) / 2);
  const full = Math.min(Math.max(...ends), best * LONGEST_BAR);
  const has = (name) => candidates.some((each) => each[name] != null);
  const name = (each) => [
    solverName(each.solver),
    each.deterministic === false && [" ", tag("nondeterministic")],
    h("div", configText(each.config)),
  ];
  const time = (each) => [
    timeOn(device, each.time_us),
    each.spread_us > 0 && h("span.below", { title: "Interquartile range" }, `± ${duration(each.spread_us / 2)}`),
  ];
  const timeBar = (each) => each.time_us && bar(each.time_us / full, colours(each.solver), each.spread_us / full);
  return table(
    [
      { title: "#", class: "muted wide fit", cell: (_, index) => index + 1 },
      { title: "Solver and config", cell: name },
      best && { title: h("span.unseen", "Time as a bar"), class: "grow", cell: timeBar },
      { title: "Time", class: "number", cell: best ? time : () => tag("not measured", "warn") },
      best && { title: "vs winner", class: "number wide", cell: (each) => ratio(each.time_us / best) },
      has("workspace_bytes") && { title: "Workspace", class: "number wide", cell: (each) => bytes(each.workspace_bytes) },
      has("max_error") && { title: "Error", class: "number wide", cell: (each) => error(each.max_error) },
    ],
    candidates,
  );
}

/** Why the first of some timed candidates won, and how clearly. `trials` are those of /v1/result. */
export function verdict([winner, second], trials) {
  const keptBecause = winningTrial(trials, winner)?.message;
  if (keptBecause && trials.some((it) => it.time_us && it.time_us <= winner.time_us && !isTrialOf(it, winner))) return keptBecause;
  if (!second?.time_us) return "the only solver with a time";
  const lead = second.time_us - winner.time_us;
  const noise = ((winner.spread_us ?? 0) + (second.spread_us ?? 0)) / 2;
  return `the runner-up takes ${percent(lead / winner.time_us)} longer${lead <= noise ? ", which is within the spread" : ""}`;
}

const isTrialOf = (trial, { solver, config }) => trial.solver === solver && Object.entries(config ?? {}).every(([name, value]) => trial.config[name] === value);
export const winningTrial = (trials, winner) => winner && trials.findLast((it) => it.time_us && isTrialOf(it, winner));

/** A long reason, such as a compile log, opens below its first line. */
export function reasonText(text) {
  const [first] = text.split("\n", 1);
  if (first === text && text.length <= SHORT_REASON_CHARS) return text;
  return h("details", h("summary", `${first.slice(0, SHORT_REASON_CHARS)} …`), h("pre", text));
}

export function rejectedPanel(rejected) {
  const columns = [
    { title: "Solver", class: "fit wide", cell: (each) => solverName(each.solver) },
    { title: "Why", class: "reason", cell: (each) => [h("div.narrow-only", solverName(each.solver)), reasonText(each.reason)] },
  ];
  return rejected.length > 0 && panel({ title: "Rejected solvers", note: String(rejected.length) }, table(columns, rejected));
}
