// Choosing a store; its profile, jobs and reports.
import { drawProfile } from "./chart.js";
import { $, element, json, reporting, request, setOptions, start, viewReport } from "./client.js";
import { choose, chosenLayer, useStore } from "./search.js";

let service, store, profile, timer;
let view = "depth";
let active = new Set();

function redraw() {
  if (!profile) return [$("chart"), $("legend")].forEach((node) => node.replaceChildren());
  drawProfile(profile.rows, { depth: store.recipe.depth, pooling: $("pooling").value, layer: chosenLayer(), onPick: choose });
}

function reportItem(report) {
  const open = reporting(() => viewReport(store, report.name));
  const when = new Date(report.created).toLocaleString() + (report.out_of_date ? " (out of date)" : "");
  return element("li", {}, element("button", { onclick: open }, `${report.kind} report`), when);
}

function jobItem(job) {
  const item = element("li", {}, `${job.analysis}: ${job.state}`);
  if (job.error) item.append(element("span", { className: "problem" }, job.error));
  if (active.has(job.id)) {
    const cancel = reporting(async () => {
      await request(`${store.base}/jobs/${job.id}`, { method: "DELETE" });
      await followJobs();
    });
    item.append(element("progress", job.total ? { max: job.total, value: job.done } : {}));
    item.append(element("button", { onclick: cancel, disabled: !service.may_write }, "Cancel"));
  }
  return item;
}

async function followJobs() {
  clearTimeout(timer);
  const [asked, before] = [store, active];
  if (before.size) timer = setTimeout(reporting(followJobs), 1000); // even if this request fails
  const { jobs } = await json(`${store.base}/jobs`);
  if (asked !== store) return;
  active = new Set(jobs.filter((job) => ["queued", "running"].includes(job.state)).map((job) => job.id));
  $("jobs").replaceChildren(...jobs.filter((job, at) => active.has(job.id) || (!at && job.state !== "done")).map(jobItem));
  if (active.size && !before.size) timer = setTimeout(reporting(followJobs), 1000);
  if (jobs.some((job) => before.has(job.id) && job.state === "done")) await openStore();
}

async function openStore() {
  const name = $("store").value;
  const base = `v1/stores/${encodeURIComponent(name)}`;
  const [info, { heads }, { reports }] = await Promise.all(["", "/heads", "/reports"].map((part) => json(base + part)));
  const newest = reports.find((report) => report.kind === "profile");
  const report = newest && (await json(`${base}/reports/${newest.name}`));
  if (name !== $("store").value) return;
  [store, profile] = [{ ...info, base }, report];
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  const counts = Object.entries(info.collections).map(([side, { ok, rows }]) => `${ok < rows ? `${ok} of ` : ""}${rows} ${side}`);
  $("summary").textContent = [info.recipe.model, ...counts, `${info.layers.length} layers`].join(" · ");
  $("profile-note").textContent = profile
    ? `Held-out R@1, image to caption, with 95% intervals. Click a point to search through that head.${profile.out_of_date ? " Out of date: the store has changed since." : ""}`
    : "No profile yet. One fits each probe at each layer, and saves the heads.";
  $("findings-box").hidden = !profile;
  $("findings").replaceChildren(...(profile?.findings ?? []).map((finding) => element("li", {}, finding)));
  $("reports").replaceChildren(...(reports.length ? reports.slice(0, 8).map(reportItem) : ["No reports yet."]));
  $("views").hidden = false;
  await Promise.all([showView(view), useStore(store, heads, redraw), followJobs()]);
}

/** Each view but the first is a module whose `open` fills its section for the chosen store. */
async function showView(name) {
  view = name;
  for (const button of $("views").children) {
    button.ariaCurrent = button.dataset.view === view;
    $(button.dataset.view).hidden = button.dataset.view !== view;
  }
  if (name !== "depth") await (await import(`./${name}.js`)).open($(name), store, service);
}

for (const button of $("views").children) button.onclick = reporting(() => showView(button.dataset.view));
$("store").onchange = reporting(openStore);
$("start-profile").onclick = reporting(async () => {
  const job = await json(`${store.base}/jobs`, { body: { analysis: "profile" } });
  active.add(job.id);
  await followJobs();
});

start(async () => {
  service = await json("v1/stores");
  if (!service.stores.length) throw new Error("There are no stores here yet.");
  const names = service.stores.map(({ name }) => name);
  setOptions($("store"), names);
  $("store").value = names.find((name) => `#${encodeURIComponent(name)}` === location.hash) ?? names[0];
  $("start-profile").disabled = !service.may_write;
  if (!service.model_loaded) $("text").placeholder = "Typing needs --load-model; click a row below";
  await openStore();
});
