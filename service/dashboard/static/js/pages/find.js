// Paste a line, see the answer. A link only fills the form in: another site must not be able to start a measurement.

import { link, record } from "../address.js";
import { ServiceCalls } from "../api.js";
import { palette } from "../charts/bars.js";
import { fill, h } from "../dom.js";
import { sentence } from "../format.js";
import { baselineNotice, TIME_PYTORCH } from "../parts/baseline.js";
import { caveatNotice } from "../parts/caveats.js";
import { deviceNamed, deviceOptions, listDevices, whyNotAttached } from "../parts/devices.js";
import { EXAMPLE } from "../parts/first-steps.js";
import { action, checkbox, EFFORTS, field, form, input, LIBRARIES, select, textArea } from "../parts/forms.js";
import { errorNotice, heading, notice, panel, tag } from "../parts/frame.js";
import { cpuNotice, libraryName, problemLink } from "../parts/labels.js";
import { launchesPanel } from "../parts/launches.js";
import { rankingTable, rejectedPanel, verdict } from "../parts/ranking.js";
import { requestPanel } from "../parts/snippets.js";
import { watchFind } from "../parts/watch-find.js";

const MODES = [
  ["hybrid", "hybrid: stored or measured"],
  ["fast", "fast: stored or predicted"],
  ["dynamic_hybrid", "dynamic_hybrid: dynamic solvers"],
  ["normal", "normal: measured again"],
];
const DEFAULTS = { mode: "hybrid", effort: "find", library: "hipfind" };
const SWITCHES = { deterministic: "Deterministic solvers only", baseline: "Also time PyTorch" };
const GUESSES = {
  predicted: ["Predicted, not measured.", "This ranking comes from other results. Nothing was run or verified for it."],
  default: ["A default, not measured.", "There was nothing to predict from. Nothing was run or verified for it."],
};

export async function render({ api, params, access, kept }) {
  const devices = await listDevices(api);
  // A find outlasts the visit, so that Back finds its answer, and a later find takes its place.
  kept.outlet ??= h("div.stack");
  const submit = (values) => {
    const given = Object.fromEntries(Object.entries(values).filter(([name, value]) => value !== DEFAULTS[name]));
    record(given);
    kept.finding?.abort();
    kept.finding = new AbortController();
    const outlet = h("div.stack");
    fill(kept.outlet, outlet);
    find(given, outlet, { api: new ServiceCalls(kept.finding.signal), access, devices }).catch((error) => fill(outlet, errorNotice(error)));
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  const attributes = { rows: 2, required: true, "data-focus": true, "data-search": true, placeholder: EXAMPLE, onkeydown };
  const question = form(
    submit,
    field("Problem", textArea("problem", params.problem, attributes)),
    h(
      "div.fields.roomy",
      field("Device", select("device", [["", "the service's default"], ...deviceOptions(devices)], params.device)),
      field("Mode", select("mode", MODES, params.mode ?? (access.may_write ? null : "fast"))),
      field("Effort", select("effort", EFFORTS, params.effort)),
      field("Library", select("library", LIBRARIES, params.library)),
      field("Workspace limit, MiB", input("limit", { type: "number", min: 0, step: "any", placeholder: "none", value: params.limit })),
    ),
    h(
      "div.row.apart",
      h("div.row.spaced", Object.entries(SWITCHES).map(([name, label]) => checkbox(name, label, Boolean(params[name])))),
      h("button.primary", "Find"),
    ),
  );
  return [heading("Find", "An MIOpenDriver line, a network config, an MIOpen key or a JSON object."), panel(null, question), kept.outlet];
}

async function find({ problem, limit, deterministic, baseline, ...choices }, outlet, context) {
  const switches = { deterministic: deterministic && true, baseline: baseline && true };
  const terms = { ...choices, workspace_limit_bytes: limit && Math.floor(limit * 2 ** 20), ...switches };
  const { spellings, notes } = await directions(context.api, problem.trim(), choices.library);
  const places = spellings.map(() => h("div.stack"));
  fill(outlet, notes.map((note) => notice("info", null, sentence(note))), places);
  for (const [index, spelling] of spellings.entries()) {
    await ask({ problem: spelling, ...terms }, places[index], { ...context, inFull: spellings.length === 1 }).catch((error) => fill(places[index], errorNotice(error)));
  }
}

/** A driver line can name three directions, and a find takes one. Only a network config is sure to name just that one. */
async function directions(api, problem, library) {
  // Some of MIOpen's keys are no valid problem.
  if (library === "miopen" && !/\s/.test(problem)) return { spellings: [problem], notes: [] };
  const { problems, notes } = await api.post("parse", { problem });
  // Where several layouts fit a convolution, MIOpen's records go by the one that its line states.
  const stated = (it) => library === "miopen" && it.problem.operation === "conv" && (problems.length === 1 ? problem : it.driver_command);
  return { spellings: problems.map((it) => stated(it) || it.network_config), notes };
}

/** Shows the answer in `place`, and until then the progress in `progress`. */
async function ask(request, place, context, progress = place) {
  const { api, devices } = context;
  const answer = await watchFind(api, request, deviceNamed(devices, request.device)?.id, progress);
  const { network_config, device, library, winner } = answer;
  const isComparable = library === "hipfind" && winner.time_us;
  const stored = isComparable ? await api.get("result", { problem: network_config, device, library }) : { trials: [] };
  answer.trials = stored.trials;
  answer.baseline ??= stored.baseline; // an answer has one only if it was asked to measure one
  if (stored.measuring) answer.note ??= stored.note;
  fill(place, answerOf(answer, request, isComparable && baselinePart(answer, request, place, context), context));
}

function baselinePart({ baseline, winner, device }, request, place, context) {
  const outlet = h("div.stack");
  const again = { ...request, mode: request.mode === "dynamic_hybrid" ? request.mode : undefined, baseline: true };
  const attributes = { access: context.access, outlet, obstacle: whyNotAttached(context.devices, device), class: "small" };
  const button = action(TIME_PYTORCH, attributes, () => ask(again, place, context, outlet));
  return [baselineNotice(baseline, winner, device, button), outlet];
}

function answerOf(answer, request, baseline, { access, inFull }) {
  const { source, device, library, candidates, winner, note } = answer;
  const guess = GUESSES[source];
  const details = h("a.button", { href: link("problem", { problem: answer.network_config, device, library }) }, "Details");
  const ranking = panel(
    { title: "Answer", note: [tag(source, guess || note ? "warn" : "good"), ` ${device} · ${libraryName(library)}`], actions: details },
    h("p", problemLink(answer), !guess && h("span.below", sentence(verdict(candidates, answer.trials)))),
    guess ? notice("warn", ...guess, note && ` ${sentence(note)}`) : [note && caveatNotice(note), cpuNotice(device)],
    baseline,
    rankingTable(candidates, device, palette(candidates.map((it) => it.solver))),
  );
  ranking.classList.toggle("guess", Boolean(guess));
  return [ranking, inFull && [rejectedPanel(answer.rejected), winner.invoker && launchesPanel(winner.invoker), requestPanel(request, device, access)]];
}
