// Polls the server, and asks for a key when it needs one.

import { notify } from "./actions.js";
import { forgetKey, request, storedKey, storeKey } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, say } from "./dom.js";
import { jobQuery, resetJobs, showJobs } from "./jobs.js";
import { closeStorage, refreshStorage } from "./storage.js";
import { duration } from "./units.js";
import { showUsage } from "./usage.js";
import { showWelcome } from "./welcome.js";

const POLL_MILLISECONDS = 2000;

let timer;
let latestPoll = 0;
// When the data on screen arrived, and for which key. It is null while there is none.
let shown = null;

function showState(state, colour) {
  say("state", state);
  byId("state").className = `badge ${colour}`;
}

function showStatus(status) {
  if (!shown) showWelcome(status);
  shown = { time: new Date(), key: storedKey() };
  showState(status.state, status.state === "ready" ? "good" : "second");
  say("unreachable", "");
  say("about", `${status.version} · up ${duration(status.uptime_seconds)}`);
  say("who", status.user);
  byId("board").hidden = false;
  byId("board").classList.remove("stale");
  showCharts(status.history);
  showUsage(status);
  showJobs(status);
}

function showTrouble({ status, body }) {
  const what = status ? `The server refuses: ${body.detail}.` : "The server cannot be reached.";
  const age = shown ? ` What you see is from ${shown.time.toLocaleTimeString("en-GB")}.` : "";
  showState(status ? "refused" : "unreachable", "bad");
  say("unreachable", `${what} Trying again.${age}`);
  byId("board").classList.add("stale");
}

// It asks the server nothing, so it works while the server is down.
function clear() {
  shown = null;
  closeStorage();
  resetJobs();
  notify("");
  for (const part of document.querySelectorAll("[data-private]")) part.replaceChildren();
  byId("board").hidden = true;
}

function askForKey(refusal) {
  clearTimeout(timer);
  latestPoll++;
  forgetKey();
  clear();
  showState("locked", "quiet");
  say("unreachable", "");
  say("refusal", refusal);
  byId("forget").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

async function poll() {
  clearTimeout(timer);
  // The key can change in /docs while the browser keeps this page for its Back button.
  if (shown && shown.key !== storedKey()) clear();
  byId("forget").hidden = !storedKey();
  byId("login").hidden = true;
  const own = ++latestPoll;
  const reply = await request("GET", `v1/status?${new URLSearchParams(jobQuery())}`);
  if (!reply || own !== latestPoll) return;
  if (reply.status === 401) return askForKey(storedKey() ? "That key is not known here, or has been revoked." : "");
  if (!document.hidden) timer = setTimeout(poll, POLL_MILLISECONDS);
  if (!reply.ok) return showTrouble(reply);
  showStatus(reply.body);
  refreshStorage();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  // fetch would throw on such a header, and that would look like a server that is down.
  if (!/^[!-~]{1,200}$/.test(key)) return askForKey("That is not a key: one begins with gw_.");
  storeKey(key);
  showState("connecting", "quiet");
  poll();
});

byId("forget").addEventListener("click", () => askForKey(""));

for (const event of ["refresh", "visibilitychange"]) {
  document.addEventListener(event, () => {
    if (!document.hidden && (byId("login").hidden || storedKey())) poll();
  });
}

poll();
