// Shown in the place of any page for which the service wants a token.

import { refresh } from "../address.js";
import { h } from "../dom.js";
import { checkbox, field, form, input } from "../parts/forms.js";
import { notice, panel } from "../parts/frame.js";
import { token } from "../token.js";

export function render() {
  const wasRefused = token.get() !== null;
  token.forget();
  const signIn = (values) => {
    token.set(values.token.trim(), "remember" in values);
    refresh();
  };
  const secret = input("token", {
    type: "password",
    required: true,
    "data-focus": true,
    autocomplete: "current-password",
    pattern: "[ -~]+",
    title: "A token has ASCII characters only",
  });
  const box = panel(
    null,
    form(
      signIn,
      h("h1", "Sign in"),
      h("p.muted", "This service needs a token. Ask whoever runs it: a read-only one shows everything, and a read-write one can also start work."),
      wasRefused && notice("bad", null, "That token is not one of this service's. Check it and try again."),
      field("Token", secret),
      checkbox("remember", "Stay signed in on this browser"),
      h("button.primary", "Sign in"),
    ),
  );
  box.classList.add("narrow");
  return box;
}
