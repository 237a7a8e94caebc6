// The URL holds the state: #/problems?dtype=fp16 names a page and its parameters.

/** A path with its query. Parameters without a value are left out, and a list repeats its name. */
export function withQuery(path, params = {}) {
  const pairs = Object.entries(params).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const query = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "" && value !== false));
  return query.size ? `${path}?${query.toString().replaceAll("%3A", ":")}` : path;
}

export const link = (page, params) => withQuery(`#/${page}`, params);

export function here() {
  const [, page, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { page, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function go(page, params) {
  const before = location.hash;
  location.hash = link(page, params);
  if (location.hash === before) refresh();
}

/** Changes some of this page's parameters. Any change but to the offset goes back to the first rows. */
export function change(params) {
  go(here().page, { ...here().params, offset: null, ...params });
}

/** Puts what the page already shows into the URL. */
export function record(params) {
  history.replaceState(history.state, "", link(here().page, params));
}

export function refresh() {
  dispatchEvent(new HashChangeEvent("hashchange"));
}
