// Buttons that change something on the server, and the message that says how it went.

import { refresh, request } from "./api.js";
import { button, byId, onClick } from "./dom.js";

const NOTICE_MILLISECONDS = 12000;

let timer;

export function notify(text, colour = "bad") {
  clearTimeout(timer);
  byId("notice").className = colour;
  byId("notice").hidden = !text;
  byId("notice-text").textContent = text;
  if (text) timer = setTimeout(() => notify(""), NOTICE_MILLISECONDS);
}

// `target` completes the label, as in "Cancel" and "job 1f… of ada". The button's name, the
// question and the outcome all use it, so each says whose work is at stake.
export function action(label, target, method, path, consequence) {
  return button(label, `${label} ${target}`, { method, path, consequence });
}

onClick("method", async ({ method, path, consequence }, clicked) => {
  const name = clicked.ariaLabel;
  if (!confirm(`${name}? ${consequence}`)) return;
  notify("");
  clicked.disabled = true;
  const reply = await request(method, path);
  clicked.disabled = false;
  if (!reply) return;
  if (reply.ok) notify(`${name}: done.`, "good");
  else if (reply.status) notify(`${name} failed: ${reply.body.detail}.`);
  else notify(`${name}: no answer came, so it may not have happened.`);
  refresh();
});

byId("dismiss").addEventListener("click", () => notify(""));
