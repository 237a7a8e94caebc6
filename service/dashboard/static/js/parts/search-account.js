// What a problem's trials show beyond the winner: the parameters that mattered, and the configs that got no time.

import { bar } from "../charts/bars.js";
import { fill, h } from "../dom.js";
import { counted, percent, ratio, words } from "../format.js";
import { select } from "./forms.js";
import { empty, panel, tag } from "./frame.js";
import { configText, solverName } from "./labels.js";
import { reasonText } from "./ranking.js";
import { pagedTable, table } from "./table.js";

const TITLE = "Which parameters mattered";
const GIVEN_UP = ["cut_off", "timed_out"];

export function importancePanel({ importance, candidates }, colours) {
  const solvers = candidates.map((it) => it.solver).filter((solver) => Object.hasOwn(importance, solver));
  if (!solvers.length) return panel(TITLE, empty("Too few configs have been timed to tell. Tuning tries more."));
  const box = h("div.paged");
  const show = (solver) => fill(box, parameters(importance[solver], colours(solver)));
  const chooser = select("importance", solvers, solvers[0], { "aria-label": "Solver", onchange: (event) => show(event.target.value) });
  return panel({ title: TITLE, actions: chooser }, show(solvers[0]));
}

function parameters(rows, colour) {
  const values = ({ values }) => {
    const best = Math.min(...values.map((it) => it.best_us));
    const chip = (it) =>
      h(
        "span.chip",
        { class: it.best_us === best && "best", title: counted(it.trials, "trial") },
        String(it.value),
        it.best_us > best && h("span.muted", ` ${ratio(it.best_us / best)}`),
      );
    return h("div.chips", values.map(chip));
  };
  const columns = [
    { title: "Parameter", class: "fit", cell: (it) => h("code.nowrap", it.name) },
    { title: h("span.unseen", "Share as a bar"), class: "wide meter", cell: (it) => bar(it.share, colour) },
    { title: h("span", { title: "Its share of the variance of log time" }, "Share"), class: "number fit", cell: (it) => percent(it.share) },
    { title: "Values, and each one's best time over the best", class: "wraps", cell: values },
  ];
  return table(columns, rows);
}

export function untimedPanel(trials) {
  const untimed = trials.filter((trial) => trial.outcome !== "ok");
  if (!untimed.length) return null;
  const isFault = (trial) => !GIVEN_UP.includes(trial.outcome);
  untimed.sort((a, b) => isFault(b) - isFault(a));
  const what = (it) => [solverName(it.solver), " ", tag(words(it.outcome), isFault(it) && "bad"), h("div", configText(it.config))];
  const columns = [
    { title: "Solver and config", class: "half", cell: what },
    { title: "Why", class: "reason", cell: (it) => reasonText(it.message) },
  ];
  return panel({ title: "Failed and abandoned trials", note: String(untimed.length) }, pagedTable("untimed", columns, untimed, 5));
}
