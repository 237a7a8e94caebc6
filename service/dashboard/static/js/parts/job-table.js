// Jobs in a list.

import { go, link, refresh } from "../address.js";
import { progressBar } from "../charts/bars.js";
import { h } from "../dom.js";
import { count, ratio, sentence } from "../format.js";
import { tag } from "./frame.js";
import { isCpu, when } from "./labels.js";
import { table } from "./table.js";

export const NAME_CHARS = 200;
export const TONES = { running: "info", done: "good", failed: "bad", cancelled: "warn" };

export const isActive = (job) => job.state === "queued" || job.state === "running";
export const jobName = (job) => job.name || `Job ${job.id}`;
export const stateTag = (job) => tag(job.state, TONES[job.state]);

export const BEFORE = "before is hipfind's own stored winner, or its default config where it had none";

const marked = (job, value) => [Number.isFinite(value) && value > 0 && isCpu(job.device) && [tag("cpu", "cpu"), " "], ratio(value)];
export const ownGain = (job) => marked(job, job.before_us / job.after_us);
export const baselineGain = (job) => marked(job, job.baseline_speedup);

/** Starts a job for each device that the problems are on, and shows it, or else the list. Each is { network_config, device }. */
export async function startJobs(api, problems, terms) {
  const jobs = [];
  for (const [device, own] of Map.groupBy(problems, (it) => it.device)) {
    const workload = own.map((it) => JSON.stringify({ problem: it.network_config, calls: it.calls ?? 1 })).join("\n");
    jobs.push(await api.post("jobs", { workload, device, ...terms(own.length) }));
  }
  if (jobs.length === 1) go("job", { id: jobs[0].id });
  else go("jobs");
}

export function jobTable(jobs) {
  const name = (job) => h("a.name", { id: `job-${job.id}`, href: link("job", { id: job.id }) }, jobName(job));
  const done = (job) => [job.failed > 0 && h("span.bad", `${count(job.failed)} failed · `), `${count(job.done)} / ${count(job.total)}`];
  return table(
    [
      { title: "Job", cell: name },
      { title: "State", cell: stateTag },
      { title: "Device", class: "wide muted", cell: (job) => job.device },
      { title: "Effort", class: "wide muted", cell: (job) => job.effort },
      { title: "Progress", class: "wide meter", cell: (job) => progressBar(job.progress, TONES[job.state]) },
      { title: "Problems", class: "number", cell: done },
      { title: "vs PyTorch", class: "number wide", cell: baselineGain },
      { title: h("span", { title: sentence(BEFORE) }, "vs own default or stored"), class: "number wide wraps", cell: ownGain },
      { title: "Started", class: "number wide", cell: (job) => when(job.created_at) },
    ],
    jobs,
  );
}

/** Calls `update` again and again while the tab is in view, for as long as it returns true and the visit lasts. */
export function poll(api, update, { everyMs = 2000, onError } = {}) {
  // A service that is restarting will answer again.
  const failed = (error) => (error.status === 401 ? refresh() : (onError?.(), true));
  const step = async () => {
    if (api.signal.aborted) return;
    if (document.hidden || (await update().catch(failed))) setTimeout(step, everyMs);
  };
  setTimeout(step, everyMs);
}
