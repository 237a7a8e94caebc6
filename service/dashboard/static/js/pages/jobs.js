// Checking a workload's coverage, starting a job, and the jobs so far.

import { change } from "../address.js";
import { fill, h } from "../dom.js";
import { ago } from "../format.js";
import { listDevices } from "../parts/devices.js";
import { empty, heading, panel } from "../parts/frame.js";
import { jobTable, poll } from "../parts/job-table.js";
import { newJob } from "../parts/new-job.js";
import { offsetOf, pager } from "../parts/table.js";

const LIMIT = 20;

export async function render(visit) {
  const { api, params } = visit;
  const offset = offsetOf(params);
  const list = h("div.paged");
  let shown, finished, form;
  const update = async () => {
    // One more than is shown tells whether there is a next page.
    const { jobs } = await api.get("jobs", { limit: LIMIT + 1, offset });
    const state = JSON.stringify(jobs.map((job) => [job, ago(job.created_at)]));
    if (state !== shown) {
      const paging = { offset, limit: LIMIT, total: offset + jobs.length, open: jobs.length > LIMIT };
      const none = empty(offset ? "There are no jobs this far down the list." : "No jobs yet. Paste a log above to start one.");
      fill(list, jobs.length ? jobTable(jobs.slice(0, LIMIT)) : none, pager("jobs", paging, (offset) => change({ offset })));
    }
    shown = state;
    if (finished !== (finished = jobs.map((job) => job.done).join())) form?.renewCoverage();
    return true; // anyone may start a job at any time
  };
  const [devices] = await Promise.all([listDevices(api), update()]);
  form = newJob(devices, visit);
  poll(api, update);
  // Records may have been imported or removed in another tab or in a terminal.
  addEventListener("focus", form.renewCoverage, { signal: api.signal });
  return [heading("Jobs", "A job tunes every problem in a workload, the most costly first."), form.content, panel("All jobs", list)];
}
