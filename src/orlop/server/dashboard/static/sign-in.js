// Signing in, by the link that `orlop ui` opens or with a token.

import { session, signInWithCode, signInWithToken } from "./api.js";
import { hurry } from "./cluster.js";
import { h, redraw } from "./dom.js";
import { sentence } from "./format.js";

const PREFIX = "#sign-in=";
let problem = "";

/** The code is taken out of the address bar and the history before it is used. */
export async function signInByLink() {
  if (!location.hash.startsWith(PREFIX)) return;
  const code = location.hash.slice(PREFIX.length);
  history.replaceState(null, "", "#/");
  await attempt(signInWithCode(code), "That link has expired, or has been used. Run orlop ui again.");
}

async function attempt(signingIn, ifRefused) {
  try {
    await signingIn;
    problem = "";
    hurry();
  } catch (error) {
    problem = (error.status === 401 && ifRefused) || sentence(error.message);
  }
  redraw();
}

export function signInPage() {
  function onsubmit(event) {
    event.preventDefault();
    attempt(signInWithToken(new FormData(event.target).get("token").trim()));
  }
  const after = (input, isNew) => isNew && input.focus();
  const said = problem || session.ended;
  return h(
    "main.sign-in",
    h(
      "form.card",
      { onsubmit },
      h("img", { src: "ui/icon.svg", alt: "", width: 44, height: 44 }),
      h("h1", "Sign in to Orlop"),
      h("p.dim", "Run ", h("code", "orlop ui"), " to be signed in at once, or paste your token."),
      h(
        "label.field",
        "Token",
        h("input", { name: "token", type: "password", autocomplete: "off", required: true, after }),
      ),
      said && h("p.problem", { role: "alert" }, said),
      h("button.primary", "Sign in"),
    ),
  );
}
