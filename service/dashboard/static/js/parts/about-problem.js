// What a problem is, and where its result came from.

import { h, joined } from "../dom.js";
import { amount, bytes, count, counted, date, round, seconds, sum, words } from "../format.js";
import { describe } from "./describe.js";
import { facts, panel } from "./frame.js";
import { solverName } from "./labels.js";
import { winningTrial } from "./ranking.js";
import { snippet } from "./snippets.js";
import { table } from "./table.js";

const HASH_CHARS = 12;

export function shapePanel(result) {
  const { operation, direction, ...fields } = { ...result.problem, ...describe(result.network_config)?.steps };
  const tensors = Object.entries(fields).filter(([, value]) => value?.lengths);
  const text = (name, value) => (Array.isArray(value) ? value.join(name === "axes" ? ", " : " × ") : value === true ? "yes" : words(String(value)));
  const options = Object.entries(fields).filter(([, value]) => value != null && value !== false && value !== "none" && !value.lengths);
  const columns = [
    { title: "Tensor", cell: ([name]) => h("code", name) },
    { title: "Lengths", cell: ([, it]) => it.lengths.join(" × ") },
    { title: "Strides", class: "wide muted", cell: ([, it]) => it.strides.join(", ") },
    { title: "Type", class: "nowrap", cell: ([, it]) => joined([it.dtype, it.layout], " ") },
  ];
  const work = result.flops && `${amount(result.flops, "FLOP")} on ${bytes(result.traffic_bytes)}, ${round(result.flops / result.traffic_bytes)} FLOP per byte`;
  return panel(
    "Shape",
    result.problem && [
      table(columns, tensors),
      facts(...options.map(([name, value]) => [words(name), text(name, value)]), ["work", work]),
      snippet("Network config", result.network_config),
    ],
    result.driver_command && snippet("Driver line", result.driver_command),
    result.miopen_key && snippet("MIOpen key", result.miopen_key),
  );
}

export function provenancePanel(result) {
  if (result.origins.length) return panel("Provenance", [...Map.groupBy(result.origins, (it) => `${it.origin}/${it.file}`).values()].map(importedFrom));
  const { trials, candidates } = result;
  if (!trials.length) return null;
  const winner = winningTrial(trials, candidates[0]) ?? trials.at(-1);
  const outcomes = [...Map.groupBy(trials, (it) => it.outcome)].map(([outcome, own]) => `${count(own.length)} ${words(outcome)}`);
  const summary = result.results.find((it) => it.device === result.device && it.library === result.library);
  return panel(
    "Provenance",
    facts(
      ["device", result.device],
      ["measured", date(winner.measured_at)],
      ["driver", winner.driver],
      ["compiler", winner.compiler],
      ["solver", [solverName(winner.solver), ` version ${winner.solver_version}, source `, h("code", winner.source_hash.slice(0, HASH_CHARS))]],
      ["time", winner.samples > 0 && `the median of ${counted(winner.samples, "sample")}`],
      ["effort", summary?.effort],
      ["trials", outcomes.join(", ")],
      ["compiling", `${seconds(sum(trials, (it) => it.compile_s))} for all trials, with an empty cache`],
    ),
  );
}

function importedFrom(origins) {
  const [{ file, origin, version, imported_at }] = origins;
  return facts(
    ["file", h("code", file)],
    ["origin", origin],
    ["MIOpen", version],
    ["imported", date(imported_at)],
    ["times", counted(origins.length, "solver")],
  );
}
