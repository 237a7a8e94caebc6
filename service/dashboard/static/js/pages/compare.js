// The winners of two devices, or of two versions, side by side.

import { change, go, link } from "../address.js";
import { changeBar } from "../charts/bars.js";
import { h } from "../dom.js";
import { count, percent, ratio } from "../format.js";
import { field, select } from "../parts/forms.js";
import { empty, errorNotice, figures, heading, panel } from "../parts/frame.js";
import { cpuNotice, libraryName, problemLink, solverName, timeOn } from "../parts/labels.js";
import { offsetOf, pager, table } from "../parts/table.js";

const LIMIT = 50;
const SHOW = [
  ["changed", "any change"],
  ["slower", "B is slower"],
  ["faster", "B is faster"],
  ["winner", "another winner"],
  ["all", "all shared problems"],
];
const THRESHOLDS = ["0.02", "0.05", "0.1", "0.25", "0.5"].map((value) => [value, `over ${percent(Number(value))} of A's time`]);

export async function render({ api, params }) {
  const { sides } = await api.get("diff/sides");
  const title = heading("Compare", "Two devices, or two versions of MIOpen or of the compiler, on the problems that both have.");
  const libraries = Map.groupBy(sides, (side) => side.library);
  const library = params.library ?? [...libraries].find(([, own]) => firstPair(own))?.[0] ?? sides[0]?.library;
  const own = libraries.get(library) ?? [];
  const pair = params.old_device ? params : firstPair(own);
  const libraryField = field(
    "Library",
    select("library", [...libraries.keys()].map((it) => [it, libraryName(it)]), library, { onchange: (event) => go("compare", { library: event.target.value }) }),
  );
  if (!pair) {
    const advice = empty("A comparison needs results of two devices or versions. Measure on a second device, or ", h("a", { href: link("import") }, "import MIOpen's databases"), ".");
    return [title, libraries.size > 1 && h("div.row", libraryField), panel(null, advice)];
  }

  const { old_device, old_version, new_device = old_device, new_version } = pair;
  const query = { library, old_device, old_version, new_device, new_version, show: params.show, threshold: params.threshold };
  const paging = { limit: LIMIT, offset: offsetOf(params) };
  const outcome = await api.get("diff", { ...query, ...paging }).then((diff) => comparison(diff, query, paging), errorNotice);
  return [title, h("div.fields.sides", libraryField, choosers(own, query)), outcome];
}

/** Two devices, or else two versions of the only one. */
function firstPair(sides) {
  const [wholes, versions] = [sides.filter((it) => !it.version), sides.filter((it) => it.version)];
  const [a, b] = wholes.length > 1 ? wholes : versions;
  return b && { old_device: a.device, old_version: a.version, new_device: b.device, new_version: b.version };
}

function choosers(sides, query) {
  const choose = (label, name, options, resets, chosen = query[name]) =>
    field(label, select(name, options, chosen, { onchange: (event) => change({ ...query, ...resets, [name]: event.target.value }) }));
  const side = (letter, prefix) => {
    const versions = sides.filter((it) => it.device === query[`${prefix}_device`] && it.version).map((it) => it.version);
    return [
      choose(`Device ${letter}`, `${prefix}_device`, [...new Set(sides.map((it) => it.device))], { [`${prefix}_version`]: null }),
      choose(`Version ${letter}`, `${prefix}_version`, [["", "current results"], ...versions]),
    ];
  };
  return [side("A", "old"), side("B", "new"), choose("Show", "show", SHOW), choose("A change is", "threshold", THRESHOLDS, {}, query.threshold ?? "0.05")];
}

function comparison(diff, { library, old_device, old_version, new_device, new_version }, paging) {
  const [a, b] = [{ device: old_device, version: old_version, library }, { device: new_device, version: new_version, library }];
  const time = (it, side, us) => h("a", { href: link("problem", { problem: it.network_config, ...side }) }, timeOn(side.device, us));
  const winners = (it) => [solverName(it.old_solver), it.old_solver !== it.new_solver && h("div.nowrap", h("span.muted", "→ "), solverName(it.new_solver))];
  const columns = [
    { title: "Problem", cell: (it) => problemLink({ ...it, ...b }) },
    { title: "Winner on A → B", class: "wide", cell: winners },
    { title: "Time A", class: "number wide", cell: (it) => time(it, a, it.old_us) },
    { title: "Time B", class: "number", cell: (it) => time(it, b, it.new_us) },
    { title: h("span.unseen", "Change as a bar"), class: "wide meter", cell: (it) => changeBar(it.ratio) },
    { title: "B over A", class: "number", cell: (it) => ratio(it.ratio) },
  ];
  const nothing = diff.compared ? "No shared problem is of this kind. Show all to see them." : "These two share no problem. Choose another pair.";
  return [
    cpuNotice(old_device, new_device),
    figures(
      ["Shared problems", count(diff.compared), `${count(diff.only_old)} only in A, ${count(diff.only_new)} only in B`],
      ["Time of B over A", ratio(diff.ratio), "geometric mean"],
      ["B is slower", count(diff.slower), percent(diff.slower / diff.compared)],
      ["B is faster", count(diff.faster), percent(diff.faster / diff.compared)],
      ["Another winner", count(diff.winner_changed), percent(diff.winner_changed / diff.compared)],
    ),
    panel(null, diff.problems.length ? table(columns, diff.problems) : empty(nothing), pager("diff", { ...paging, total: diff.total }, (offset) => change({ offset }))),
  ];
}
