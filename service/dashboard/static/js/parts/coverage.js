// How much of a workload is stored, and the lines of it that were left out.

import { shares, swatch } from "../charts/bars.js";
import { h } from "../dom.js";
import { count, counted, percent, sentence, sum, words } from "../format.js";
import { notice, panel, tag } from "./frame.js";
import { cpuNotice, libraryName, problemLink, solverName, timeOn } from "./labels.js";
import { snippet } from "./snippets.js";
import { pagedTable } from "./table.js";

const TONES = { stored: "good", naive: "warn", outdated: "info", missing: "bad", unsupported: null };
const colourOf = (state) => `var(--${state === "outdated" ? "accent" : (TONES[state] ?? "series-rest")})`;

export function coveragePanels(report) {
  const { device, library, counts, problems } = report;
  const states = Object.keys(TONES).filter((state) => counts[state]);
  const key = (state) =>
    h("span", swatch(colourOf(state)), `${count(counts[state])} ${state}`, state !== "unsupported" && h("span.muted", `${percent(report.shares[state])} of the cost`));
  const columns = [
    { title: "Line", class: "number wide muted", cell: (it) => count(it.line) },
    { title: "Problem", cell: (it) => [problemLink({ ...it, device, library }), it.reason && h("span.below", sentence(it.reason))] },
    { title: "Calls", class: "number wide", cell: (it) => count(it.calls) },
    { title: "State", cell: (it) => [tag(it.state, TONES[it.state]), it.unfinished && [" ", tag("unfinished", "warn", "Its find has not ended, so a faster kernel may exist.")]] },
    { title: "Winner", class: "wide", cell: (it) => solverName(it.solver) },
    { title: "Time", class: "number wide", cell: (it) => timeOn(device, it.time_us) },
    { title: h("span", { title: "Calls times time. A missing problem's time is estimated from its size." }, "Cost"), class: "number", cell: (it) => percent(it.state === "unsupported" ? null : it.share) },
  ];
  const commands = problems.map((it) => it.tune_command).filter(Boolean);
  return [
    panel(
      { title: "Coverage", note: `${counted(problems.length, "problem")} on ${device} · ${libraryName(library)}` },
      h("div", shares(states.map((state) => ({ size: counts[state], colour: colourOf(state), title: state }))), h("div.legend", states.map(key))),
      report.note && notice("info", null, sentence(report.note)),
      problems.some((it) => it.time_us) && cpuNotice(device),
      commands.length > 0 && snippet("Commands that make MIOpen tune the gaps, the most costly first", commands.join("\n")),
      pagedTable("coverage", columns, problems, 10),
    ),
    readingPanels(report),
  ];
}

/** How the workload of a coverage report or a job was read. */
export const readingPanels = (report) => [report.notes.map((it) => notice("info", `Line ${count(it.line)}:`, `${it.note}.`)), skippedPanel(report)];

/** A log's other output is only counted. */
function skippedPanel({ skipped, skipped_counts: counts }) {
  if (!sum(Object.values(counts), Number)) return null;
  const note = Object.entries(counts).filter(([, size]) => size).map(([kind, size]) => `${count(size)} ${words(kind)}`);
  const listed = skipped.filter((it) => it.kind !== "noise");
  const columns = [
    { title: "Line", class: "number muted", cell: (it) => count(it.line) },
    { title: "Why, and its text", class: "reason", cell: (it) => [it.reason, h("div.config", it.text)] },
  ];
  return panel({ title: "Lines left out", note: note.join(", ") }, listed.length > 0 && pagedTable("skipped", columns, listed, 5));
}
