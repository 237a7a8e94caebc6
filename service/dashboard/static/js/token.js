// The token that the browser holds. One that is not lasting belongs to its tab, yet signing out must end it too.

const KEY = "hipfind.token";
/** Every tab sees the time of the last sign-out, and a tab's own token holds only while that is the one it noted. */
const SIGNED_OUT = "hipfind.signed-out";

const lastSignOut = (storage) => storage.getItem(SIGNED_OUT) ?? "";

export const token = {
  get() {
    if (lastSignOut(sessionStorage) !== lastSignOut(localStorage)) sessionStorage.removeItem(KEY);
    return sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
  },
  set(value, lasting) {
    sessionStorage.setItem(SIGNED_OUT, lastSignOut(localStorage));
    sessionStorage.removeItem(KEY);
    (lasting ? localStorage : sessionStorage).setItem(KEY, value);
  },
  /** Only the one that this tab uses. Other tabs may be using a lasting one. */
  forget: () => (sessionStorage.getItem(KEY) === null ? localStorage : sessionStorage).removeItem(KEY),
};

export function signOutEverywhere() {
  [sessionStorage, localStorage].forEach((storage) => storage.removeItem(KEY));
  localStorage.setItem(SIGNED_OUT, String(Date.now()));
}

/** Also for a page that slept in the browser's history meanwhile. */
export function onSignOutElsewhere(react) {
  let seen = lastSignOut(localStorage);
  const check = () => seen !== (seen = lastSignOut(localStorage)) && react();
  addEventListener("storage", (event) => event.key === SIGNED_OUT && check());
  addEventListener("pageshow", check);
}
