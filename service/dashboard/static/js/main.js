// Shows the page that the URL names.
//
// A page is a module with `render(visit)`, which resolves to its content. A visit has the URL's `params`, an `api`
// whose calls end with the visit, and the token's `access`.

import { here, link, refresh } from "./address.js";
import { Api, token } from "./api.js";
import { fill, h } from "./dom.js";
import { errorNotice, heading } from "./parts/frame.js";
import { offerThemes } from "./theme.js";

/** Each page's module, and the entry of the top bar that it belongs to. */
const PAGES = new Map([
  ["", ["overview", ""]],
  ["problems", ["problems", "problems"]],
  ["problem", ["problem", "problems"]],
  ["find", ["find", "find"]],
  ["jobs", ["jobs", "jobs"]],
  ["job", ["job", "jobs"]],
  ["compare", ["compare", "compare"]],
  ["import", ["import", "import"]],
]);

const main = document.querySelector("main");
let visiting, shownSubject, access;

async function show() {
  visiting?.abort();
  const { signal } = (visiting = new AbortController());
  const { page, params } = here();
  main.ariaBusy = "true";
  const content = await contentOf(page, { params, api: new Api(signal) });
  if (signal.aborted) return;

  fill(main, content);
  main.ariaBusy = "false";
  document.title = `${main.querySelector("h1").textContent} · hipfind`;
  showTopBar(PAGES.get(page)?.[1]);
  const subject = [page, params.id, page === "problem" && params.problem, Boolean(access)].join();
  if (subject !== shownSubject) {
    scrollTo(0, 0);
    if (shownSubject !== undefined) main.focus({ preventScroll: true });
    main.querySelector("[data-focus]")?.focus();
  }
  shownSubject = subject;
}

async function contentOf(page, visit) {
  if (!PAGES.has(page)) return [heading("No such page"), h("p", h("a", { href: link("") }, "Go to the overview"))];
  try {
    const loading = import(`./pages/${PAGES.get(page)[0]}.js`);
    access ??= await visit.api.get("access");
    return await (await loading).render({ ...visit, access });
  } catch (error) {
    if (error.status === 401) {
      access = null;
      return (await import("./pages/sign-in.js")).render();
    }
    const retry = h("button", { type: "button", onclick: refresh }, "Try again");
    return [heading("This page cannot be shown"), errorNotice(error), h("div", retry)];
  }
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
  token.forget();
  access = null;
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
addEventListener("hashchange", show);
offerThemes(document.getElementById("theme"));
show();
