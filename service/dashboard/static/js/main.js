// Shows the page that the URL names.
//
// A page is a module with `render(visit)`, which resolves to its content. A visit has the URL's `params`, an `api`
// whose calls end with the visit, the token's `access`, and `kept`, an object that is the same when Back returns to it.
// All pages load at the start: a browser never tries again to fetch a module that it missed while the service was down.

import { here, link, refresh } from "./address.js";
import { ServiceCalls } from "./api.js";
import { fill, h } from "./dom.js";
import { currentEntry, forgetAll, leave, refill } from "./memory.js";
import { render as compare } from "./pages/compare.js";
import { render as families } from "./pages/families.js";
import { render as find } from "./pages/find.js";
import { render as imports } from "./pages/import.js";
import { render as job } from "./pages/job.js";
import { render as jobs } from "./pages/jobs.js";
import { render as overview } from "./pages/overview.js";
import { render as problem } from "./pages/problem.js";
import { render as problems } from "./pages/problems.js";
import { render as signIn } from "./pages/sign-in.js";
import { errorNotice, heading } from "./parts/frame.js";
import { revealTurnedPage } from "./parts/table.js";
import { offerThemes } from "./theme.js";
import { onSignOutElsewhere, signOutEverywhere } from "./token.js";

/** Each page, and the entry of the top bar that it belongs to. */
const PAGES = new Map([
  ["", [overview, ""]],
  ["problems", [problems, "problems"]],
  ["problem", [problem, "problems"]],
  ["families", [families, "families"]],
  ["find", [find, "find"]],
  ["jobs", [jobs, "jobs"]],
  ["job", [job, "jobs"]],
  ["compare", [compare, "compare"]],
  ["import", [imports, "import"]],
]);

const main = document.querySelector("main");
let visiting, shownEntry, shownSubject, access;

async function show() {
  visiting?.abort();
  const { signal } = (visiting = new AbortController());
  const { page, params } = here();
  const entry = currentEntry();
  main.ariaBusy = "true";
  const content = await contentOf(page, { params, api: new ServiceCalls(signal), kept: entry.kept });
  if (signal.aborted) return;

  if (shownEntry) leave(shownEntry, main);
  fill(main, content);
  refill(entry, main);
  main.ariaBusy = "false";
  document.title = `${main.querySelector("h1").textContent} · hipfind`;
  showTopBar(PAGES.get(page)?.[1]);
  const subject = [page, params.id, page === "problem" && params.problem, Boolean(access)].join();
  if (subject !== shownSubject) {
    scrollTo(0, 0);
    if (shownSubject !== undefined) main.focus({ preventScroll: true });
    main.querySelector("[data-focus]")?.focus();
  }
  if (entry !== shownEntry && entry.scroll !== null) scrollTo(0, entry.scroll);
  revealTurnedPage();
  [shownEntry, shownSubject] = [entry, subject];
}

async function contentOf(page, visit) {
  if (!PAGES.has(page)) return [heading("No such page"), h("p", h("a", { href: link("") }, "Go to the overview"))];
  try {
    const [render] = PAGES.get(page);
    access ??= await visit.api.get("access");
    return await render({ ...visit, access });
  } catch (error) {
    if (error.status === 401) {
      forgetUser();
      return signIn();
    }
    const retry = h("button", { type: "button", onclick: refresh }, "Try again");
    return [heading("This page cannot be shown"), errorNotice(error), h("div", retry)];
  }
}

/** What was kept has one token's answers in it, and its buttons. */
function forgetUser() {
  access = shownEntry = null;
  forgetAll();
}

function showTopBar(entry) {
  for (const anchor of document.querySelectorAll("nav a")) {
    anchor.ariaCurrent = anchor.hash === link(entry) ? "page" : null;
  }
  document.getElementById("sign-out").hidden = !access?.needs_token;
  document.getElementById("read-only").hidden = !access || access.may_write;
}

document.getElementById("skip").addEventListener("click", () => main.focus());
document.getElementById("sign-out").addEventListener("click", () => {
  signOutEverywhere();
  forgetUser();
  refresh();
});
onSignOutElsewhere(() => {
  forgetUser();
  refresh();
});
addEventListener("keydown", (event) => {
  const search = main.querySelector("[data-search]");
  if (search && event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
    search.select();
  }
});
history.scrollRestoration = "manual"; // the browser would scroll before the page is there
addEventListener("hashchange", show);
offerThemes(document.getElementById("theme"));
show();
