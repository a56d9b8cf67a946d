// Devices, memory, users and jobs.

import { bar, byId, element, update } from "./dom.js";
import { bytes, count, duration } from "./units.js";

const JOB_COLOURS = { queued: "second", running: "accent", done: "good", failed: "bad", cancelled: "quiet" };
const FILLS = { buffers: "Calls in flight", kept: "Kept tensors", stored: "Stored on disk" };

const userName = (name) => name || "local user";
const note = (text) => (text ? element("small", {}, text) : null);
const warned = (text, wrong) => element("span", { class: wrong ? "bad" : "" }, text);

// A row is a list of cells, each a child or a list of them. Cells follow their column's heading.
function fill(id, rows) {
  const headings = [...byId(id).parentElement.tHead.rows[0].cells];
  const cell = (content, column) => {
    const made = element("td", { class: headings[column].className }, ...[content].flat());
    const label = headings[column].textContent.trim();
    if (column && label) made.dataset.label = label;
    return made;
  };
  update(byId(id), rows.map((cells) => element("tr", {}, ...cells.map(cell))));
}

function action(label, method, path, question) {
  return element("button", { "data-method": method, "data-path": path, "data-question": question }, label);
}

function deviceRow({ name, model, workers, live, busy, queued, restarts }) {
  return [
    [name, note(model)],
    [`${busy} of ${workers}`, bar(busy / workers, "accent")],
    warned(count(live), live < workers),
    count(queued),
    count(restarts),
  ];
}

function gauge(label, { used, limit }) {
  const amount = limit === null ? bytes(used) : `${bytes(used)} of ${bytes(limit)}`;
  return element(
    "div",
    {},
    element("div", { class: "ends" }, element("span", {}, label), element("span", { class: "quiet" }, amount)),
    limit === null ? null : bar(used / limit, used > 0.9 * limit ? "bad" : "accent"),
  );
}

function userRow(user, mayStop) {
  const { name, limits } = user;
  const against = (used, limit) => warned(bytes(used), used > 0.9 * limit);
  const question = `Stop all calls of ${name}, and cancel their jobs?`;
  return [
    [userName(name), user.admin ? element("span", { class: "quiet" }, " · admin") : null],
    duration(user.compute_seconds),
    count(user.running),
    count(user.queued),
    count(user.jobs),
    against(user.buffer_bytes, limits.max_buffer_bytes),
    against(user.kept_bytes, limits.max_kept_bytes),
    against(user.storage_bytes, limits.max_storage_bytes),
    // The user of a server with no keys has no name for the route to take.
    mayStop && name ? action("Stop", "DELETE", `v1/users/${encodeURIComponent(name)}/calls`, question) : null,
  ];
}

function jobRow(job) {
  const colour = JOB_COLOURS[job.state];
  const trouble = job.waiting_for ?? Object.values(job.errors)[0];
  const unfinished = job.state === "queued" || job.state === "running";
  const question = `Cancel the job ${job.id} (${job.name})? The items that have finished are kept.`;
  const made = new Date(job.created);
  return [
    [job.name, note(job.id)],
    userName(job.owner),
    [element("span", { class: `badge ${colour}` }, job.state), note(trouble?.detail)],
    [`${count(job.finished)} of ${count(job.items)}`, bar(job.finished / job.items, colour)],
    warned(count(job.failed), job.failed),
    made.toDateString() === new Date().toDateString() ? made.toLocaleTimeString("en-GB") : made.toLocaleDateString("sv"),
    unfinished ? action("Cancel", "POST", `v1/jobs/${job.id}/cancel`, question) : null,
  ];
}

export function showTables(status) {
  fill("devices", status.devices.map(deviceRow));
  fill("users", status.users.map((user) => userRow(user, status.admin)));
  fill("jobs", status.jobs.map(jobRow));
  update(byId("memory"), Object.entries(FILLS).map(([key, label]) => gauge(label, status.memory[key])));
  byId("whose").textContent = status.admin ? "" : "yours, against your limits";
  byId("job-counts").textContent = Object.entries(status.job_counts)
    .filter(([, number]) => number)
    .map(([state, number]) => `${count(number)} ${state}`)
    .join(" · ");
  byId("job-table").hidden = !status.jobs.length;
  byId("no-jobs").hidden = !!status.jobs.length;
}
