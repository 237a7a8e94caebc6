// Paste a line, see the answer. A link only fills the form in: another site must not be able to start a measurement.

import { link, record } from "../address.js";
import { palette } from "../charts/bars.js";
import { fill, h } from "../dom.js";
import { sentence } from "../format.js";
import { deviceNamed, deviceOptions, listDevices } from "../parts/devices.js";
import { EXAMPLE } from "../parts/first-steps.js";
import { attempt, checkbox, EFFORTS, field, form, input, LIBRARIES, select, textArea } from "../parts/forms.js";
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
const GUESSES = {
  predicted: ["Predicted, not measured.", "This ranking comes from other results. Nothing was run or verified for it."],
  default: ["A default, not measured.", "There was nothing to predict from. Nothing was run or verified for it."],
};

export async function render(visit) {
  const { api, params, access } = visit;
  const devices = await listDevices(api);
  const outlet = h("div.stack");
  const button = h("button.primary", "Find");
  const submit = (values) => {
    const given = Object.fromEntries(Object.entries(values).filter(([name, value]) => value !== DEFAULTS[name]));
    record(given);
    attempt(button, outlet, () => find(given, devices, outlet, visit));
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey) return;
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
    h("div.row.apart", checkbox("deterministic", "Deterministic solvers only", Boolean(params.deterministic)), button),
  );
  return [heading("Find", "An MIOpenDriver line, a network config, an MIOpen key or a JSON object."), panel(null, question), outlet];
}

async function find({ problem, limit, deterministic, ...choices }, devices, outlet, { api, access }) {
  const terms = { ...choices, workspace_limit_bytes: limit && Math.floor(limit * 2 ** 20), deterministic: deterministic && true };
  const spellings = await directions(api, problem.trim(), choices.library);
  const places = spellings.map(() => h("div.stack"));
  fill(outlet, places);
  for (const [index, spelling] of spellings.entries()) {
    const request = { problem: spelling, ...terms };
    const shown = await watchFind(api, request, deviceNamed(devices, choices.device)?.id, places[index]).then(
      (answer) => answerOf(answer, request, access, spellings.length === 1),
      errorNotice,
    );
    fill(places[index], shown);
  }
}

/** A driver line can name three directions, and a find takes one. Some of MIOpen's keys are no valid problem. */
async function directions(api, problem, library) {
  if (library === "miopen" && !/\s/.test(problem)) return [problem];
  const { problems } = await api.post("parse", { problem });
  return problems.length === 1 ? [problem] : problems.map((it) => it.driver_command ?? it.network_config);
}

function answerOf(answer, request, access, inFull) {
  const { source, device, library, candidates, winner, note } = answer;
  const guess = GUESSES[source];
  const details = h("a.button", { href: link("problem", { problem: answer.network_config, device, library }) }, "Details");
  const ranking = panel(
    { title: "Answer", note: [tag(source, guess ? "warn" : "good"), ` ${device} · ${libraryName(library)}`], actions: details },
    h("p", problemLink(answer), !guess && h("span.below", sentence(verdict(candidates)))),
    guess ? notice("warn", ...guess, note && ` ${sentence(note)}`) : [cpuNotice(device), note && notice("info", null, sentence(note))],
    rankingTable(candidates, device, palette(candidates.map((it) => it.solver))),
  );
  ranking.classList.toggle("guess", Boolean(guess));
  return [ranking, inFull && [rejectedPanel(answer.rejected), winner.invoker && launchesPanel(winner.invoker), requestPanel(request, winner.invoker, access)]];
}
