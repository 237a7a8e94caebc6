// One job: live while it runs, and its before-and-after report.

import { change, refresh } from "../address.js";
import { CallError } from "../api.js";
import { bar, progressBar } from "../charts/bars.js";
import { fill, h, joined } from "../dom.js";
import { count, date, seconds } from "../format.js";
import { gain, TIME_PYTORCH } from "../parts/baseline.js";
import { readingPanels } from "../parts/coverage.js";
import { deviceNamed, listDevices } from "../parts/devices.js";
import { action } from "../parts/forms.js";
import { figures, heading, notice, panel, tag } from "../parts/frame.js";
import { baselineGain, BEFORE, isActive, jobName, NAME_CHARS, ownGain, poll, startJobs, stateTag, TONES } from "../parts/job-table.js";
import { cpuNotice, problemLink, solverName, timeOn } from "../parts/labels.js";
import { reasonText } from "../parts/ranking.js";
import { offsetOf, pagedTable, pager, table } from "../parts/table.js";
import { watchFind } from "../parts/watch-find.js";

const LIMIT = 50;
const POLL_MS = 700;
const TASK_TAGS = { waiting: ["waiting"], found: ["found", "info"], done: ["done", "good"], failed: ["failed", "bad"] };

export async function render(visit) {
  const { api, params } = visit;
  const paging = { limit: LIMIT, offset: offsetOf(params) };
  const read = () => Promise.all([api.get(`jobs/${encodeURIComponent(params.id)}/report`, paging), listDevices(api)]);
  const [top, outlet, connection, summary, report, failures] = Array.from({ length: 6 }, () => h("div.stack"));
  const shown = new Map();
  /** Drawing a part only when it has changed keeps a click, a selection or an open log from being lost. */
  const draw = (place, state, content) => {
    if (shown.get(place) !== JSON.stringify(state)) fill(place, content());
    shown.set(place, JSON.stringify(state));
  };
  const show = ([job, devices]) => {
    const isAway = isActive(job) && !deviceNamed(devices, job.device)?.attached;
    fill(connection);
    draw(top, [job.state, job.failed > 0, lacksBaseline(job)], () => title(job, outlet, visit));
    draw(summary, [{ ...job, problems: null, skipped: null }, isAway], () => progress(job, isAway));
    draw(report, job.problems, () => reportPanel(job, paging));
    draw(failures, job.failures, () => failuresPanel(job));
    return true; // someone else may resume it
  };
  const first = await read();
  show(first);
  const lost = () => fill(connection, notice("warn", "The service does not answer.", "This page carries on when it is back."));
  poll(api, async () => show(await read()), { everyMs: isActive(first[0]) ? POLL_MS : undefined, onError: lost });
  return [top, outlet, connection, summary, report, failures, readingPanels(first[0])];
}

const lacksBaseline = (job) => !isActive(job) && job.problems.some((it) => it.after_us && !it.baseline_us);

/** A job of plain finds measures only what is lacking, which is PyTorch's time. One find first shows whether it can. */
async function timePytorch(api, job, outlet) {
  const { problems } = await api.get(`jobs/${job.id}/report`);
  const measured = problems.filter((it) => it.after_us).map((it) => ({ ...it, device: job.device }));
  const lacking = measured.find((it) => !it.baseline_us);
  if (lacking && deviceNamed(await listDevices(api), job.device)?.attached) {
    const { baseline } = await watchFind(api, { problem: lacking.network_config, device: job.device, baseline: true }, job.device, outlet);
    if (!baseline.version) throw new CallError(422, baseline.reason);
  }
  const name = [...`PyTorch's times for ${jobName(job)}`].slice(0, NAME_CHARS).join("");
  await startJobs(api, measured, () => ({ name, effort: "find", baseline: true }));
}

function title(job, outlet, { api, access }) {
  const steer = (label, verb, attributes) =>
    action(label, { access, outlet, ...attributes }, async () => {
      await api.post(`jobs/${job.id}/${verb}`);
      refresh();
    });
  const terms = [job.device, `effort ${job.effort}`, job.budget_s && `budget ${seconds(job.budget_s)}`, `started ${date(job.created_at)}`];
  return heading(
    jobName(job),
    [h("span", { role: "status" }, stateTag(job)), " ", joined(terms)],
    lacksBaseline(job) && action(TIME_PYTORCH, { access, outlet }, () => timePytorch(api, job, outlet)),
    job.failed > 0 && steer("Retry the failed", "retry"),
    // Both keep their places, so that a second click does not undo the first.
    isActive(job) && [h("button", { disabled: true }, "Resume"), steer("Cancel", "cancel", { id: "steer" })],
    job.state === "cancelled" && [steer("Resume", "resume", { id: "steer", class: "primary" }), h("button", { disabled: true }, "Cancel")],
  );
}

function progress(job, isAway) {
  return [
    isAway && notice("warn", "Waiting for a worker.", "Start ", h("code", "hipfind worker"), ` on a machine with a ${job.device}.`),
    job.state !== "done" && progressBar(job.progress, TONES[job.state]),
    cpuNotice(job.device),
    figures(
      ["Problems done", `${count(job.done)} / ${count(job.total)}`, job.failed ? h("span.bad", `${count(job.failed)} failed`) : "none failed"],
      ["Trials", count(job.trials), `${seconds(job.spent_s)} of measuring`],
      ["Before", timeOn(job.device, job.before_us), "calls × time, hipfind without this job"],
      ["After", timeOn(job.device, job.after_us), "calls × time, with its winners"],
      ["vs before", ownGain(job), "over hipfind's own default config or stored winner"],
      ["vs PyTorch", baselineGain(job), baselineRemark(job)],
    ),
  ];
}

function baselineRemark(job) {
  if (job.baseline_us) return ["PyTorch takes ", timeOn(job.device, job.baseline_us), " where it was timed"];
  if (!job.baseline) return "not timed by this job";
  return isActive(job) || !job.after_us ? "not timed yet" : "no time: the worker lacks PyTorch, or it failed";
}

function reportPanel(job, paging) {
  const { device, problems } = job;
  const longest = Math.max(...problems.map((it) => it.calls * Math.max(it.before_us ?? 0, it.after_us ?? 0)));
  const bars = (it) => it.after_us && h("div.pair", bar((it.calls * it.before_us) / longest, "var(--series-rest)"), bar((it.calls * it.after_us) / longest, "var(--accent)"));
  const winner = (it) => (it.state === "done" ? solverName(it.solver) : [tag(...TASK_TAGS[it.state]), " ", it.solver && solverName(it.solver)]);
  const hasBaseline = job.baseline_us > 0;
  const columns = [
    { title: "Problem", cell: (it) => [problemLink({ ...it, device }), h("div.narrow-only", winner(it))] },
    { title: "Calls", class: "number wide", cell: (it) => count(it.calls) },
    { title: "Winner", class: "wide nowrap", cell: winner },
    { title: "Calls × time", class: "wide meter", cell: bars },
    { title: "Before", class: "number wide", cell: (it) => h("span", { title: it.before_solver }, timeOn(device, it.before_us)) },
    { title: "After", class: "number", cell: (it) => timeOn(device, it.after_us) },
    { title: "vs before", class: `number wraps${hasBaseline ? " wide" : ""}`, cell: (it) => gain(it.before_us, it.after_us) },
    hasBaseline && { title: "PyTorch", class: "number wide", cell: (it) => timeOn(device, it.baseline_us) },
    hasBaseline && { title: "vs PyTorch", class: "number wraps", cell: (it) => gain(it.baseline_us, it.after_us) },
  ];
  return panel(
    { title: "Before and after", note: BEFORE },
    table(columns, problems),
    pager("report", { ...paging, total: job.total }, (offset) => change({ offset })),
  );
}

function failuresPanel({ failures, device }) {
  const columns = [
    { title: "Line", class: "number muted wide", cell: (it) => count(it.line) },
    { title: "Problem", class: "half", cell: (it) => problemLink({ ...it, device }) },
    { title: "Why", class: "reason", cell: (it) => reasonText(it.reason) },
  ];
  return failures.length > 0 && panel({ title: "Failed problems", note: count(failures.length) }, pagedTable("failures", columns, failures, 10));
}
