// What an empty perf db shows.

import { link } from "../address.js";
import { h } from "../dom.js";
import { panel } from "./frame.js";
import { serviceUrl } from "../api.js";
import { quoted, snippet } from "./snippets.js";

export const EXAMPLE = "conv -n 1 -c 8 -H 16 -W 16 -k 8 -y 3 -x 3 -p 1 -q 1 -F 1";

/** `hipfind` is the command as the service's machine needs it. */
export function firstSteps(hipfind, access) {
  const where = `Or in a shell on the service's machine${access.needs_token ? ", with HIPFIND_TOKEN set" : ""}`;
  const step = (title, text, command, label, href, primary) =>
    panel(title, h("p.muted", text), snippet(where, command), h("div", h("a.button", { href, class: primary && "primary" }, label)));
  const url = `--url ${quoted(serviceUrl())}`;
  return h(
    "div.grid.steps",
    step(
      "Find a kernel",
      "Give one problem. Each solver that applies is compiled, checked and timed, and the winner is stored.",
      `${hipfind} find ${url} '${EXAMPLE}'`,
      "Try an example",
      link("find", { problem: EXAMPLE }),
      true,
    ),
    step(
      "Tune a model",
      "Run it once with MIOPEN_ENABLE_LOGGING_CMD=1. A job tunes every problem in the log.",
      `${hipfind} tune ${url} model.log`,
      "Start a job",
      link("jobs"),
    ),
    step(
      "Bring MIOpen's results",
      "Import find-dbs and perf-dbs to browse them, compare them and see what they lack.",
      `${hipfind} import ${url} ~/.config/miopen`,
      "Import files",
      link("import"),
    ),
  );
}
