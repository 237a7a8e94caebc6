// Shown in the place of any page for which the service wants a token.

import { refresh } from "../address.js";
import { ServiceCalls } from "../api.js";
import { fill, h } from "../dom.js";
import { checkbox, field, form, input } from "../parts/forms.js";
import { errorNotice, notice, panel } from "../parts/frame.js";
import { token } from "../token.js";

const refusal = () => notice("bad", null, "That token is not one of this service's. Check it and try again.");

export function render() {
  const outlet = h("div.stack", token.get() !== null && refusal());
  token.forget();
  // A token is kept only once the service has taken it, since a lasting one replaces that of other tabs.
  const signIn = async (values) => {
    try {
      await new ServiceCalls().check(values.token.trim());
    } catch (error) {
      fill(outlet, error.status === 401 ? refusal() : errorNotice(error));
      return secret.select();
    }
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
      outlet,
      field("Token", secret),
      checkbox("remember", "Stay signed in on this browser"),
      h("button.primary", "Sign in"),
    ),
  );
  box.classList.add("narrow");
  return box;
}
