// What one user has stored, the largest first, with buttons to delete it.

import { action, notify } from "./actions.js";
import { request } from "./api.js";
import { byId, fillTable, note, onClick, say, update } from "./dom.js";
import { deleteJob } from "./jobs.js";
import { Pager } from "./pager.js";
import { bytes, plural, userName } from "./units.js";

const KINDS = { tensor: "stored tensor", kept: "kept tensor", job: "job", program: "program" };
const FOR_GOOD = "This cannot be undone.";

const pager = new Pager("storage-pages", "stored data");
// Null while the list is closed.
let owner = null;
let latestRequest = 0;

const qualified = (name) => encodeURIComponent(`${owner}/${name}`);

function deleteButton({ kind, name, detail }) {
  if (kind === "job") return deleteJob({ id: name, name: detail, owner });
  const [noun, path] =
    kind === "program" ? [kind, `v1/programs/${encodeURIComponent(name)}`] : ["tensor", `v1/tensors/${qualified(name)}`];
  return action("Delete", `${noun} ${name} of ${userName(owner)}`, "DELETE", path, FOR_GOOD);
}

function show({ totals, items, matching }, prefix) {
  const sums = Object.entries(totals).filter(([, { count }]) => count);
  say("storage-totals", sums.map(([kind, sum]) => `${bytes(sum.bytes)} in ${plural(sum.count, KINDS[kind])}`).join(" · "));
  const cells = (item) => [[item.name, note(item.detail)], KINDS[item.kind], bytes(item.bytes), deleteButton(item)];
  fillTable("stored", items.map((item) => [`${item.kind} ${item.name}`, cells(item)]));
  pager.show(matching);

  const tensors = totals.tensor.count + totals.kept.count;
  const target = `of ${userName(owner)} whose names begin with “${prefix}”`;
  const path = `v1/tensors?prefix=${qualified(prefix)}`;
  const group = action(`Delete ${plural(tensors, "tensor")}`, target, "DELETE", path, FOR_GOOD);
  update(byId("delete-group"), prefix && tensors > 1 ? [group] : []);
}

export async function refreshStorage() {
  if (owner === null) return;
  const own = ++latestRequest;
  const prefix = byId("prefix").value.trim();
  const reply = await request("GET", `v1/status/storage?${new URLSearchParams({ owner, prefix, ...pager.query })}`);
  if (!reply || own !== latestRequest) return;
  if (reply.ok) show(reply.body, prefix);
  else notify(`The stored data cannot be listed: ${reply.body.detail}.`);
  byId("storage").ariaBusy = !reply.ok;
}

export function closeStorage() {
  owner = null;
  latestRequest++;
  byId("storage").hidden = true;
  byId("prefix").value = "";
  for (const part of byId("storage").querySelectorAll("[data-private]")) part.replaceChildren();
}

onClick("storage", async ({ storage: name }) => {
  closeStorage();
  owner = name;
  pager.offset = 0;
  say("storage-title", `Storage of ${userName(owner)}`);
  byId("storage").ariaBusy = true;
  byId("storage").hidden = false;
  byId("storage-title").focus();
  await refreshStorage();
  byId("storage").scrollIntoView({ block: "nearest" });
});

byId("prefix").addEventListener("input", () => {
  // The button names the old prefix until the reply comes.
  byId("delete-group").replaceChildren();
  pager.offset = 0;
  refreshStorage();
});

byId("storage-close").addEventListener("click", () => {
  document.querySelector(`[data-storage="${CSS.escape(owner)}"]`)?.focus();
  closeStorage();
});
