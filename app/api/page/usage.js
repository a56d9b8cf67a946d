// Devices, memory and users.

import { action } from "./actions.js";
import { bar, button, byId, element, fillTable, note, say, update } from "./dom.js";
import { bytes, count, duration, isLimit, usage, userName } from "./units.js";

const GAUGES = { buffers: "Calls in flight", kept: "Tensors kept in memory", stored: "Stored on disk" };

const nearlyFull = (used, limit) => isLimit(limit) && used > 0.9 * limit;
const warned = (text, wrong) => element("span", { class: wrong ? "bad" : "" }, text);
const fillBar = (used, limit) =>
  isLimit(limit) ? bar([used / limit, nearlyFull(used, limit) ? "bad" : "accent"]) : null;

function deviceRow({ name, model, workers, live, busy, queued, restarts }) {
  return [
    [name, note(model)],
    [`${busy} of ${workers}`, bar([busy / workers, "accent"])],
    warned(count(live), live < workers),
    count(queued),
    count(restarts),
  ];
}

function gauge(label, { used, limit }, amount = usage(used, limit)) {
  const words = [element("span", {}, label), element("span", { class: "quiet" }, amount)];
  return element("div", {}, element("div", { class: "ends" }, ...words), fillBar(used, limit));
}

function userRow(user, mayStop) {
  const { name, limits, storage_bytes: stored } = user;
  const against = (used, limit) => warned(bytes(used), nearlyFull(used, limit));
  const path = `v1/users/${encodeURIComponent(name)}/calls`;
  return [
    [userName(name), user.admin && name ? element("span", { class: "quiet" }, " · admin") : null],
    duration(user.compute_seconds),
    count(user.running),
    count(user.queued),
    count(user.jobs),
    against(user.buffer_bytes, limits.max_buffer_bytes),
    against(user.kept_bytes, limits.max_kept_bytes),
    [usage(stored, limits.max_storage_bytes), fillBar(stored, limits.max_storage_bytes)],
    [
      button("Browse", `Browse the storage of ${userName(name)}`, { storage: name }),
      // The user of a server with no keys has no name for the route to take.
      mayStop && name ? action("Stop", `all calls of ${name}`, "DELETE", path, "Their jobs are cancelled too.") : null,
    ],
  ];
}

export function showUsage({ admin, devices, memory, disk, users }) {
  const gauges = Object.entries(GAUGES).map(([key, label]) => gauge(label, memory[key]));
  if (disk) gauges.push(gauge("Disk", disk, `${bytes(disk.limit - disk.used)} free of ${bytes(disk.limit)}`));
  update(byId("memory"), gauges);
  fillTable("devices", devices.map((device) => [device.name, deviceRow(device)]));
  fillTable("users", users.map((user) => [user.name, userRow(user, admin)]));
  say("whose", admin ? "" : "yours, against your limits");
  say("users-title", admin ? "Users" : "Your usage");
}
