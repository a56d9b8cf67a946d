// The list of jobs, its filters, and a job's errors.

import { action, notify } from "./actions.js";
import { request } from "./api.js";
import { bar, button, byId, element, fillTable, note, onClick, say, update } from "./dom.js";
import { Pager } from "./pager.js";
import { count, moment, plural, userName } from "./units.js";

const COLOURS = { queued: "quiet", running: "accent", done: "good", failed: "bad", cancelled: "quiet" };
const MOST_MESSAGES = 100;
const MOST_ITEMS = 8;

const pager = new Pager("job-pages", "jobs");

export const jobName = ({ id, name, owner }) => `job ${id} (${name}) of ${userName(owner)}`;

export const deleteJob = (job) =>
  action("Delete", jobName(job), "DELETE", `v1/jobs/${job.id}`, "It stops, and its results are lost for good.");

// The API calls a job done if any one item succeeded, which must not look like a success.
function badge({ state, failed, items }) {
  const mixed = 2 * failed > items ? ["mostly failed", "bad"] : ["partly failed", "second"];
  const [word, colour] = state === "done" && failed ? mixed : [state, COLOURS[state]];
  return element("span", { class: `badge ${colour}` }, word);
}

function jobRow(job) {
  const { id, state, items, finished, failed } = job;
  const trouble = job.waiting_for ?? Object.values(job.errors)[0];
  const unfinished = state === "queued" || state === "running";
  return [
    [job.name, note(id)],
    userName(job.owner),
    [badge(job), note(trouble?.detail)],
    [
      `${count(finished - failed)} of ${count(items)} ok${failed ? ", " : ""}`,
      failed ? element("span", { class: "bad" }, `${count(failed)} failed`) : null,
      bar([(finished - failed) / items, COLOURS[state]], [failed / items, "bad"]),
    ],
    moment(job.created),
    [
      failed ? button("Errors", `Errors of ${jobName(job)}`, { errors: id }) : null,
      unfinished
        ? action("Cancel", jobName(job), "POST", `v1/jobs/${id}/cancel`, "The items that have finished are kept.")
        : deleteJob(job),
    ],
  ];
}

export function jobQuery() {
  const owner = byId("job-owner").value;
  return { jobs: byId("job-filter").value, ...(owner && { owner }), ...pager.query };
}

export function showJobs({ jobs, jobs_matching: matching, job_counts: counts, jobs_with_failures: failures, users }) {
  const states = Object.entries(counts).filter(([, number]) => number);
  const owners = users.filter(({ name }) => name).map(({ name }) => [name, name]);
  const option = ([value, label]) => element("option", { value, "data-key": value }, label);
  update(byId("job-owner"), [["", "All users"], ...owners].map(option));
  byId("job-owner").hidden = owners.length < 2;
  byId("job-filters").hidden = !states.length;
  say("job-counts", states.map(([state, number]) => `${count(number)} ${state}`).join(" · "));
  say("job-failures", failures ? `${count(failures)} with failed items` : "");
  say("no-jobs", states.length ? "No job matches." : "No jobs. The header “Prefer: respond-async” runs a call as a job.");
  fillTable("jobs", jobs.map((job) => [job.id, jobRow(job)]));
  pager.show(matching);
}

export function resetJobs() {
  pager.offset = 0;
  byId("job-filter").value = "all";
  byId("errors").close();
}

// Thousands of items often fail for one reason, so each message is listed once.
function errorList(errors) {
  const groups = new Map();
  for (const [item, { code, detail }] of Object.entries(errors)) {
    const message = `${code}: ${detail}`;
    if (!groups.has(message)) groups.set(message, []);
    groups.get(message).push(item);
  }
  const lines = [...groups].slice(0, MOST_MESSAGES).map(([message, items]) => {
    const some = items.slice(0, MOST_ITEMS).join(", ") + (items.length > MOST_ITEMS ? ", …" : "");
    return element("li", {}, message, note(`${plural(items.length, "item")}: ${some}`));
  });
  const rest = groups.size - lines.length;
  return rest ? [...lines, element("li", {}, `GET /v1/jobs/ID has ${plural(rest, "more message")}.`)] : lines;
}

onClick("errors", async ({ errors: id }) => {
  const reply = await request("GET", `v1/jobs/${id}`);
  if (!reply) return;
  if (!reply.ok) return notify(`The errors cannot be shown: ${reply.body.detail}.`);
  say("errors-title", `Errors of ${jobName(reply.body)}`);
  update(byId("error-list"), errorList(reply.body.errors));
  byId("errors").showModal();
});

byId("job-filters").addEventListener("change", () => pager.go(0));
