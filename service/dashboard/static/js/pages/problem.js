// One problem on one device: who won, why, and how to ask for it.

import { go, link, refresh } from "../address.js";
import { palette } from "../charts/bars.js";
import { roofline } from "../charts/roofline.js";
import { bestSoFar, timeAgainstWorkspace } from "../charts/trials.js";
import { fill, h, joined } from "../dom.js";
import { bytes, counted, rate, sentence, words } from "../format.js";
import { provenancePanel, shapePanel } from "../parts/about-problem.js";
import { baselineNotice, TIME_PYTORCH } from "../parts/baseline.js";
import { caveatNotice } from "../parts/caveats.js";
import { describe } from "../parts/describe.js";
import { deviceNamed, listDevices, whyNoJob, whyNotAttached } from "../parts/devices.js";
import { action, select } from "../parts/forms.js";
import { empty, figures, heading, notice, panel, tag } from "../parts/frame.js";
import { poll } from "../parts/job-table.js";
import { cpuNotice, isCpu, libraryName, timeOn } from "../parts/labels.js";
import { launchesPanel } from "../parts/launches.js";
import { rankingTable, rejectedPanel, verdict, winningTrial } from "../parts/ranking.js";
import { importancePanel, untimedPanel } from "../parts/search-account.js";
import { requestPanel } from "../parts/snippets.js";
import { progressText, watchFind } from "../parts/watch-find.js";

export async function render(visit) {
  const { api, params, access } = visit;
  const query = { problem: params.problem, device: params.device, library: params.library, version: params.version };
  const [result, devices] = await Promise.all([api.get("result", query), listDevices(api)]);
  const { candidates, device, library } = result;
  const [winner] = candidates;
  const isOwn = library === "hipfind";
  const colours = palette([...candidates, ...result.trials].map((it) => it.solver));
  const outlet = h("div.stack");
  const request = requestFor(result, params.problem);
  const ranking = () => panel({ title: "Ranked solvers", note: verdict(candidates, result.trials) }, rankingTable(candidates, device, colours));
  return [
    title(result, devices, elsewhere(result), isOwn && !result.version && measureButtons(result, devices, outlet, visit)),
    outlet,
    result.version && versionNotice(result),
    result.measuring ? progressNotice(result, api, query) : stateNotice(result),
    winner && [
      cpuNotice(device),
      headline(result),
      isOwn && baselinePart(result, devices, visit),
      isOwn
        ? [ranking(), charts(result, colours, probeButton(result, devices, outlet, visit)), importancePanel(result, colours)]
        : h("div.split", ranking(), workspacePanel(candidates, winner, colours)),
    ],
    rejectedPanel(result.rejected),
    untimedPanel(result.trials),
    winner?.invoker && launchesPanel(winner.invoker),
    h("div.grid", h("div.stack", shapePanel(result)), h("div.stack", provenancePanel(result), request && requestPanel(request, device, access))),
  ];
}

/** A find that has an answer now, if there is one. A driver line may name several problems, so it is not used. */
function requestFor({ network_config, device, library, state, obstacle, trials, version }, spelling) {
  if (version || !device) return null;
  // Only a key or a line tells which of MIOpen's layouts is meant where several fit.
  if (library !== "hipfind") return state === "stored" && { problem: spelling.trim(), device, library };
  if (state === "stored") return { problem: network_config, device };
  return !obstacle && !(state === "missing" && trials.length) && { problem: network_config, device, mode: "fast" };
}

function title(result, devices, ...actions) {
  const parts = describe(result.network_config);
  const device = deviceNamed(devices, result.device);
  const where = joined([device?.model ? device.name : result.device, device?.model, libraryName(result.library)]);
  if (!parts) return heading(result.network_config, ["An MIOpen key that is no valid problem · ", where], actions);
  const traits = joined([parts.type, parts.options.join(", "), where]);
  return heading([h("span.muted", `${parts.operation} ${words(parts.direction)}`), " ", h("span.whole", parts.shape)], traits, actions);
}

/** A way to the same problem's other results. */
function elsewhere({ network_config, device, library, results }) {
  const href = (it) => link("problem", { problem: network_config, device: it.device, library: it.library });
  const others = results.filter((it) => it.device !== device || it.library !== library);
  const options = others.map((it) => [href(it), `${it.device} · ${libraryName(it.library)}`]);
  const onchange = (event) => event.target.value && location.assign(event.target.value);
  const prompt = ["", counted(others.length, "other result")];
  return others.length > 0 && select("elsewhere", [prompt, ...options], "", { "aria-label": "Other results of this problem", onchange });
}

function measureButtons({ network_config, device, state, caveat, obstacle, trials }, devices, outlet, { api, access }) {
  const measure = (terms) => async () => {
    await watchFind(api, { problem: network_config, device, ...terms }, device, outlet);
    refresh();
  };
  const shared = { access, outlet, obstacle: obstacle ? sentence(obstacle) : whyNotAttached(devices, device) };
  const primary = { ...shared, id: "measure", class: "primary" };
  if (state === "stored") {
    const again = action("Tune again", caveat ? shared : primary, measure({ mode: "normal", effort: "tune" }));
    return [again, caveat && action("Measure the rest", primary, measure({}))];
  }
  // Trials that all failed would otherwise be taken as the answer.
  const mode = state === "missing" && trials.length ? "normal" : undefined;
  return [action("Tune", shared, measure({ mode, effort: "tune" })), action("Measure", primary, measure({ mode }))];
}

function baselinePart({ network_config, device, baseline, candidates: [winner], version }, devices, { api, access }) {
  const [box, outlet] = [h("div.stack"), h("div.stack")];
  const measure = async () => {
    const answer = await watchFind(api, { problem: network_config, device, baseline: true }, device, outlet);
    // A reason that lies with the machine is not stored, so showing the page again would lose it.
    if (answer.baseline.time_us) return refresh();
    fill(outlet);
    show(answer.baseline);
  };
  const button = !version && action(TIME_PYTORCH, { access, outlet, obstacle: whyNotAttached(devices, device), class: "small" }, measure);
  const show = (known) => fill(box, baselineNotice(known, winner, device, button), outlet);
  return show(baseline);
}

function versionNotice({ network_config, device, library, version }) {
  const current = h("a", { href: link("problem", { problem: network_config, device, library }) }, "Show the current result");
  return notice("info", `Only the times of ${library === "miopen" ? "MIOpen version" : "the compiler"} ${version}.`, current, ".");
}

/** For a find that goes on whoever started it: this page before it was left, another user or a job. */
function progressNotice(first, api, query) {
  const status = h("p.notice.tone-info", { role: "status" });
  const show = ({ trials, device }) => fill(status, h("strong", "Not final."), " ", progressText(trials, device));
  poll(api, async () => {
    const result = await api.get("result", query);
    return result.measuring ? show(result) : refresh();
  });
  return show(first);
}

function stateNotice({ state, library, device, network_config, trials, note, obstacle, version }) {
  if (state === "stale") return notice("warn", "Outdated.", sentence(note), " Measuring it again starts from its former best configs.");
  if (state === "stored") {
    if (library === "hipfind") return note && caveatNotice(note);
    return notice("info", "Imported from MIOpen.", "These are its times for its own solvers. hipfind has neither measured nor verified them.");
  }
  if (version) return notice("info", "That version has no time for this problem.");
  if (obstacle) return notice("bad", "It cannot be measured here.", sentence(obstacle));
  if (trials.length) return notice("bad", "No solver has a right result.", "The reasons are below.");
  const predict = h("a", { href: link("find", { problem: network_config, device, library, mode: "fast" }) }, "ask for a prediction");
  return notice("info", `Nothing is stored for this problem${device ? ` on ${device}` : ""}.`, library === "miopen" ? "Import a find-db that has it, or " : "Measure it, or ", predict, ".");
}

function headline({ candidates: [winner], device, flops, traffic_bytes, caveat }) {
  const mark = (text) => h("span", { class: isCpu(device) && "cpu" }, text);
  return figures(
    ["Winner", h("span.winner", { title: winner.solver }, winner.solver), caveat && ["so far ", tag(words(caveat), "warn")]],
    ["Time", timeOn(device, winner.time_us)],
    flops > 0 && ["Arithmetic", mark(rate(flops, winner.time_us, "FLOP"))],
    traffic_bytes > 0 && ["Bandwidth", mark(rate(traffic_bytes, winner.time_us, "B"))],
    ["Workspace", bytes(winner.workspace_bytes)],
  );
}

const workspacePanel = (points, winner, colours) => panel("Time against workspace", timeAgainstWorkspace(points, winner, colours));

function charts(result, colours, probe) {
  const { trials, ceilings } = result;
  const winner = winningTrial(trials, result.candidates[0]);
  const hasRoof = result.flops > 0 && (ceilings.flops || ceilings.bytes);
  return h(
    "div.grid",
    winner && panel("Best so far", bestSoFar(trials, winner, colours)),
    winner && workspacePanel(trials.filter((trial) => trial.time_us), winner, colours),
    panel({ title: "Roofline", actions: probe }, hasRoof ? roofline(result, colours) : empty("This device's ceilings have not been measured.")),
  );
}

/** The probes are sized for a GPU, and would take the cpu device hours. */
function probeButton({ ceilings, device }, devices, outlet, { api, access }) {
  if (!ceilings.probes.length || isCpu(device)) return null;
  return action("Measure the ceilings", { access, outlet, obstacle: whyNoJob(devices, device), class: "small" }, async () => {
    const job = await api.post("jobs", { workload: ceilings.probes.join("\n"), device, name: "Roofline probes" });
    go("job", { id: job.id });
  });
}
