// An invoker's launches.

import { h } from "../dom.js";
import { bytes, count } from "../format.js";
import { panel } from "./frame.js";
import { table } from "./table.js";

const CODE_ID_CHARS = 12;

export function launchesPanel(invoker) {
  const size = (lengths) => lengths.filter((length, axis) => !axis || lengths.slice(axis).some((it) => it > 1)).map(count).join(" × ");
  const columns = [
    { title: "#", class: "muted wide fit", cell: (_, index) => index + 1 },
    { title: "Kernel and arguments", cell: (it) => [h("code", it.kernel), h("div.config", it.args.map(argument).join(", "))] },
    { title: "Grid", class: "number", cell: (it) => size(it.grid) },
    { title: "Block", class: "number", cell: (it) => size(it.block) },
    { title: "Dynamic LDS", class: "number wide", cell: (it) => bytes(it.lds_bytes) },
    { title: "Code", class: "number wide", cell: (it) => h("code.muted", { title: it.code }, it.code.slice(0, CODE_ID_CHARS)) },
  ];
  return panel({ title: "Launches", note: `of the first solver's invoker, for ${invoker.arch}` }, table(columns, invoker.launches));
}

function argument(arg) {
  if ("tensor" in arg) return arg.offset_bytes ? `${arg.tensor}+${arg.offset_bytes}` : arg.tensor;
  if ("workspace_offset" in arg) return `workspace+${arg.workspace_offset}`;
  return arg.scalar ?? (Array.isArray(arg.value) ? `{${arg.value.length} × ${arg.dtype}}` : String(arg.value));
}
