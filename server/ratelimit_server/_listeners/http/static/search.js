// The search, which does what `ratelimit why` does.

import { admin, turns } from "./api.js";
import { badge, button, byId, html, note, option, problem, show } from "./dom.js";
import { counted, idOf, keyFromText, nameOf, sentence } from "./format.js";
import { openKey } from "./key-dialog.js";

const begin = turns();
let asked = "";

function explanation(one, limiters) {
  const label = `Change ${nameOf(one)} in ${one.limiter}`;
  return html(
    "article",
    { class: "card", "data-id": idOf(one) },
    html(
      "div",
      { class: "bar" },
      html(
        "h3",
        {},
        html("bdi", { class: "key" }, nameOf(one)),
        html("span", { class: "quiet" }, ` in ${one.limiter} `),
        one.deniedNow ? badge("denied", "denied now") : badge("good", "not denied now"),
      ),
      limiters.has(one.limiter) && button("Change…", () => openKey(one, limiters), { "aria-label": label }),
    ),
    html("p", {}, one.sentences.join(" ")),
    one.commands.length && [
      html("p", { class: "quiet" }, one.deniedNow ? "To lift it from a shell:" : "To give it more room from a shell:"),
      html("pre", {}, one.commands.join("\n")),
    ],
  );
}

/** A key can be blocked, or given a limit, before its first call. */
function unseenKey(key, limiters) {
  const open = () => openKey({ limiter: byId("unseen").value, key }, limiters);
  const choice = html("select", { id: "unseen" }, [...limiters.keys()].map((name) => option(name)));
  return html("div", { class: "buttons" }, html("label", {}, "Take it as a whole key of ", choice), button("Change…", open));
}

/** Without a text, it asks the last question again. An empty text clears the answer. */
export async function search(limiters, text = asked) {
  const isLatest = begin();
  if (text !== asked) {
    show(byId("found"), text && note("Looking…"));
    show(byId("explanations"));
  }
  asked = text;
  if (!text) return;
  const { error, explanations = [] } = await admin("Why", { text });
  if (!isLatest()) return;
  const summary = explanations.length
    ? `${counted(explanations.length, "key")}, as of ${new Date().toLocaleTimeString()}.`
    : "No key with this text was seen in the last hour, or has an override. " +
      "Among very many keys, a quiet one is found only by its whole text. " +
      "If the key is made of a header and more, give that header's whole line, as in “X-Tenant: acme”.";
  show(byId("found"), error ? problem(sentence(error.message)) : note(summary));
  show(
    byId("explanations"),
    explanations.map((one) => explanation(one, limiters)),
    !error && !explanations.length && limiters.size && unseenKey(keyFromText(text), limiters),
  );
}
