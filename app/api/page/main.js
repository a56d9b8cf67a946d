// Polls the server, asks for a key when it needs one, and sends what the buttons ask for.

import { showCharts } from "./charts.js";
import { byId } from "./dom.js";
import { showTables } from "./tables.js";
import { duration } from "./units.js";

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 8000;
const KEY = "gradwire-key";

let timer;
let latestPoll = 0;
let lastHeard = null;

async function ask(method, path) {
  const key = sessionStorage.getItem(KEY);
  const response = await fetch(path, {
    method,
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MILLISECONDS),
  });
  return { ok: response.ok, status: response.status, body: await response.json() };
}

function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}

function showState(state, colour) {
  say("state", state);
  byId("state").className = `badge ${colour}`;
}

function showStatus(status) {
  lastHeard = new Date();
  showState(status.state, status.state === "ready" ? "good" : "second");
  say("unreachable", "");
  say("about", `${status.version} · up ${duration(status.uptime_seconds)}`);
  say("who", status.user);
  byId("forget").hidden = !sessionStorage.getItem(KEY);
  byId("login").hidden = true;
  byId("board").hidden = false;
  byId("board").classList.remove("stale");
  showCharts(status.history);
  showTables(status);
}

function showTrouble(what) {
  const age = lastHeard ? ` What you see is from ${lastHeard.toLocaleTimeString("en-GB")}.` : "";
  showState("unreachable", "bad");
  say("unreachable", `${what} Trying again.${age}`);
  byId("board").classList.add("stale");
}

function askForKey(refusal) {
  sessionStorage.removeItem(KEY);
  lastHeard = null;
  showState("locked", "quiet");
  for (const id of ["unreachable", "notice", "about", "who"]) say(id, "");
  for (const id of ["users", "jobs"]) byId(id).replaceChildren();
  say("refusal", refusal);
  byId("forget").hidden = byId("board").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

async function poll() {
  clearTimeout(timer);
  const own = ++latestPoll;
  const reply = await ask("GET", "v1/status").catch(() => null);
  if (own !== latestPoll) return;
  if (reply?.status === 401) {
    askForKey(sessionStorage.getItem(KEY) ? "That key is not known here, or has been revoked." : "");
    return;
  }
  if (!document.hidden) timer = setTimeout(poll, POLL_MILLISECONDS);
  if (reply?.ok) showStatus(reply.body);
  else showTrouble(reply ? `The server refuses: ${reply.body.detail}.` : "The server cannot be reached.");
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  // fetch would throw on such a header, and that would look like a server that is down.
  if (!/^[!-~]{1,200}$/.test(key)) return askForKey("That is not a key: one begins with gw_.");
  sessionStorage.setItem(KEY, key);
  poll();
});

byId("forget").addEventListener("click", () => {
  sessionStorage.removeItem(KEY);
  poll();
});

byId("board").addEventListener("click", async ({ target }) => {
  const { method, path, question } = target.dataset;
  if (!method || !confirm(question)) return;
  target.disabled = true;
  const reply = await ask(method, path).catch(() => null);
  say("notice", reply?.ok ? "" : `That did not work: ${reply?.body.detail ?? "no answer came"}.`);
  target.disabled = false;
  poll();
});

document.addEventListener("visibilitychange", () => {
  if (!document.hidden && byId("login").hidden) poll();
});

poll();
