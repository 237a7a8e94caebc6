// Plots of a problem's trials.

import { svg } from "../dom.js";
import { bytes, count, duration, ratio, roundDuration, words } from "../format.js";
import { dot, linearAxis, logAxis, plot } from "./plot.js";

const configOf = (trial) => Object.entries(trial.config ?? {}).map((entry) => entry.join("=")).join(" ");
const titleOf = (trial) => `${trial.solver}: ${duration(trial.time_us)}${typeof trial.config === "object" ? `\n${configOf(trial)}` : ""}`;

/** Every trial in the order of measuring, under a line that follows the best. `winner` is one of them. */
export function bestSoFar(trials, winner, colours) {
  const numbered = trials.map((trial, index) => ({ ...trial, number: index + 1 }));
  const timed = numbered.filter((trial) => trial.time_us);
  const records = [];
  for (const trial of timed) if (!records.length || trial.time_us < records.at(-1).time_us) records.push(trial);
  const [first, fastest, best] = [records[0], records.at(-1), numbered[trials.indexOf(winner)]];
  const yAxis = logAxis(timed.map((trial) => trial.time_us), roundDuration);
  const marks = (x, y) => {
    const steps = records.map((trial) => `H${x(trial.number)}V${y(trial.time_us)}`).join("");
    const cross = (trial) =>
      svg(
        "path.cross",
        { d: `M${x(trial.number) - 2.5},${y(yAxis.high) - 2.5}l5,5m0,-5l-5,5` },
        svg("title", `${trial.solver}: ${words(trial.outcome)}\n${configOf(trial)}`),
      );
    return [
      numbered.filter((trial) => !trial.time_us).map(cross),
      svg("path.line", { d: `M${x(first.number)},${y(first.time_us)}${steps}H${x(trials.length)}` }),
      timed.map((it) => dot(x(it.number), y(it.time_us), colours(it.solver), titleOf(it), it !== best)),
    ];
  };
  const gain = best.time_us >= first.time_us ? "" : `, ${ratio(first.time_us / best.time_us)} as fast as hipfind's own first config`;
  return plot(
    { label: "Time by trial", xAxis: linearAxis(trials.length, count), yAxis, xTitle: "trial", marks },
    `Trial ${count(best.number)} of ${count(trials.length)} is the winner${gain}.`,
    winner.message && fastest.time_us < best.time_us && ` Trial ${count(fastest.number)} led it by less than the noise.`,
    timed.length < trials.length && " Crosses have no time.",
  );
}

/** `points` are timed trials or candidates. The line joins `winner` to the best of those that need less workspace. */
export function timeAgainstWorkspace(points, winner, colours) {
  const sorted = points.toSorted((a, b) => a.workspace_bytes - b.workspace_bytes || a.time_us - b.time_us);
  const front = [];
  for (const point of sorted.filter((it) => it.workspace_bytes < winner.workspace_bytes)) {
    if (!front.length || point.time_us < front.at(-1).time_us) front.push(point);
  }
  front.push(winner);
  const most = sorted.at(-1).workspace_bytes || 1;
  const xAxis = linearAxis(most, bytes, 1024 ** Math.floor(Math.log2(most) / 10));
  const marks = (x, y) => {
    const steps = front.map((point) => `H${x(point.workspace_bytes)}V${y(point.time_us)}`).join("");
    const mark = (it) => dot(x(it.workspace_bytes), y(it.time_us), colours(it.solver), titleOf(it), !front.includes(it));
    return [
      svg("path.line", { d: `M${x(front[0].workspace_bytes)},${y(front[0].time_us)}${steps}H${x(most)}` }),
      sorted.filter((point) => !front.includes(point)).map(mark),
      front.map(mark),
    ];
  };
  const yAxis = logAxis(points.map((point) => point.time_us), roundDuration);
  return plot({ label: "Time against workspace", xAxis, yAxis, xTitle: "workspace", marks }, tradeOff(front));
}

function tradeOff(front) {
  const [leanest, winner] = [front[0], front.at(-1)];
  const need = (point) => (point.workspace_bytes ? bytes(point.workspace_bytes) : "no workspace");
  if (leanest === winner) return `The winner needs ${need(winner)}${winner.workspace_bytes ? ", the least of all" : ""}.`;
  return `The winner needs ${need(winner)}. With ${need(leanest)}, the best takes ${ratio(leanest.time_us / winner.time_us)} as long.`;
}
