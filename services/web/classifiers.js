// Probing classifiers and interventions: start them, follow them, and show their reports.
import { element, json, reporting, request, setOptions, shape, viewReport } from "./client.js";

const INTERNAL = ["status", "id", "content_hash", "error", "source", "source_stamp", "thumbnail", "truncated"];
const FREE_TEXT = ["text", "text_id", "image_id", "word", "start", "end", "lemma", "head"];
const KINDS = ["probe", "intervene"];
const TONES = { "linearly present": "good", used: "good", "present but entangled": "mixed", undecided: "open" };
const LINES = {
  probe: [
    ["linear", "score", "#0072b2", "linear"], ["MLP", "score", "#d55e00", "mlp"], ["baseline", "baseline", "#1c2430"],
    ["shuffled", "shuffled", "#98a1ae"], ["layer 0", "layer0", "#009e73"], ["control task", "control_task", "#a0522d"],
    ["random weights", "random_weights", "#6a3d9a"], ["confound alone", "confound_alone", "#cc79a7"],
  ],
  intervene: (name) => [
    ["the probe's directions", name, "#0072b2", "own"], ["random, mean", `random_${name}`, "#98a1ae"],
    ["random, largest", `random_${name}_max`, "#1c2430"],
  ],
};
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [760, 270, 52, 16, 10, 36];
let stopFollowing = () => {};

const format = (value) =>
  typeof value !== "number" || Number.isInteger(value) ? `${value ?? ""}` : Math.abs(value) < 5e-4 ? value.toExponential(1) : value.toFixed(3);
const field = (name, control) => element("label", {}, element("span", {}, name), control);
const filled = (options) => Object.fromEntries(Object.entries(options).filter(([, value]) => (value ?? "") !== ""));

function choice(name, values = []) {
  const select = element("select", { name });
  setOptions(select, values);
  return select;
}

/** A line of `lines` is its name, column and colour, and for a solid one with an interval, whose rows it takes. */
function chart(rows, lines, label) {
  const series = lines
    .map(([name, column, colour, own]) => {
      const some = rows.filter((row) => row[column] != null && (row.method || row.probe === (own ?? "linear")));
      return { name, column, colour, own, some };
    })
    .filter(({ some }) => some.length);
  const values = series.flatMap(({ column, some }) => some.flatMap((row) => [row[column], row[`${column}_high`] ?? 0]));
  const [low, high] = [Math.min(0, ...values), rows[0].method ? Math.max(1e-6, ...values) : 1];
  const layers = [...new Set(rows.map((row) => row.layer))];
  const [first, last] = [layers[0] - 0.5, layers.at(-1) + 0.5];
  const x = (layer) => LEFT + ((layer - first) / (last - first)) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - ((Math.min(high, Math.max(low, value)) - low) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  const parts = [shape("text", { x: WIDTH / 2, y: HEIGHT - 3, "text-anchor": "middle" }, "layer")];
  for (let step = 0; step <= 4; step++) {
    const value = low + ((high - low) * step) / 4;
    parts.push(shape("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value), stroke: "#e8ebf0" }));
    parts.push(shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, Number(value.toPrecision(2))));
  }
  for (const layer of layers.filter((_, at) => at % Math.ceil(layers.length / 16) === 0)) {
    parts.push(shape("text", { x: x(layer), y: HEIGHT - BOTTOM + 15, "text-anchor": "middle" }, layer));
  }
  for (const { name, column, colour, own, some } of series) {
    const at = some.length > 1 ? some.map((row) => [row.layer, row]) : [-0.2, 0.2].map((side) => [some[0].layer + side, some[0]]);
    const points = (key, pairs = at) => pairs.map(([layer, row]) => `${x(layer)},${y(row[key])}`).join(" ");
    const stroke = { fill: "none", stroke: colour, "stroke-width": own ? 2 : 1.3, "stroke-dasharray": own ? "" : "4 3" };
    parts.push(shape("polyline", { points: points(column), ...stroke }));
    if (!own) continue;
    const band = `${points(`${column}_low`)} ${points(`${column}_high`, at.toReversed())}`;
    parts.push(shape("polygon", { points: band, fill: colour, opacity: 0.12, "pointer-events": "none" }));
    for (const row of some) {
      const title = shape("title", {}, `${name}, layer ${row.layer}: ${format(row[column])}; ${row.verdict}`);
      parts.push(shape("circle", { cx: x(row.layer), cy: y(row[column]), r: 3, fill: colour }, title));
    }
  }
  const legend = series.map(({ name, colour, own }) => element("span", { style: `color: ${colour}` }, `${own ? "━" : "┈"} ${name}`));
  return [
    element("p", { className: "quiet" }, label),
    shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label }, ...parts),
    element("div", { className: "row wrap" }, ...legend),
  ];
}

function results(report) {
  const { rows, columns, kind, settings } = report;
  const measure = settings.tokens ? ["logit_shift", "Change of the logit difference"] : ["kl", "KL of the next token"];
  const drawn =
    kind === "probe"
      ? chart(rows, LINES.probe, `Held-out ${settings.task === "classes" ? "accuracy" : "R²"} with 95% intervals, and the linear probe's controls`)
      : chart(rows, LINES.intervene(measure[0]), `${measure[1]}, with 95% intervals`);
  const cell = (row, name) =>
    name === "verdict"
      ? element("td", {}, element("span", { className: `verdict ${TONES[row.verdict] ?? "weak"}`, title: row.reason }, row.verdict))
      : element("td", {}, format(row[name]));
  const head = element("tr", {}, ...columns.map((name) => element("th", {}, name.replaceAll("_", " "))));
  const body = rows.map((row) => element("tr", {}, ...columns.map((name) => cell(row, name))));
  const stale = report.out_of_date ? [element("p", { className: "problem" }, "Out of date: the store has changed since.")] : [];
  return [
    ...stale,
    ...drawn,
    element("ul", {}, ...report.findings.map((finding) => element("li", {}, finding))),
    element("p", { className: "quiet" }, "Layer 0 is the embeddings, L the output of block L, and the last follows the final norm."),
    element("div", { className: "scroll" }, element("table", {}, head, ...body)),
  ];
}

function probeForm(store, service, start) {
  const [on, pooling] = [choice("on", Object.keys(store.collections)), choice("pooling")];
  const columns = element("datalist", { id: "classifier-columns" });
  const [label, confound, group, split] = ["label", "confound", "group", "split"].map((name) => {
    const input = element("input", { name, type: "search", required: name === "label", placeholder: name === "label" ? "a column" : "optional" });
    input.setAttribute("list", columns.id);
    return input;
  });
  const file = element("input", { name: "labels", type: "file", accept: ".csv,.tsv,.txt,.json,.jsonl" });
  const control = choice("control", ["", ...service.stores.map(({ name }) => name).filter((name) => name !== store.name)]);
  on.onchange = () => {
    const collection = store.collections[on.value];
    const names = collection.columns.filter((name) => ![...INTERNAL, ...FREE_TEXT].includes(name));
    setOptions(columns, on.value === "images" ? names : [...names, "length"]);
    setOptions(pooling, collection.poolings);
  };
  if ("words" in store.collections) on.value = "words";
  if (on.value) on.onchange();
  const fields = { On: on, Label: label, "Labels file": file, Pooling: pooling, Confound: confound, "Group by": group, "Split by": split, "Random weights": control };
  return form("Is it there?", "Probe", fields, service.may_write, [columns], async () => {
    const chosen = [on, label, pooling, confound, group, split, control].map((input) => [input.name, input.value]);
    await start({ analysis: "probe", ...filled({ ...Object.fromEntries(chosen), labels: await file.files[0]?.text() }) });
  });
}

function interveneForm(service, start) {
  const [label, layer, method] = [choice("probed"), choice("layer"), choice("method", ["leace", "project", "push"])];
  const [toward, tokens, prompt] = [["toward", "a class"], ["tokens", "is,are"], ["prompt", "optional"]].map(([name, placeholder]) =>
    element("input", { name, placeholder, type: "search" }),
  );
  const note = element("p", { className: "quiet" });
  let probes = [];
  const named = (probe) => `${probe.label} (${probe.on})`;
  const fields = { Probe: label, Layer: layer, Method: method, Toward: toward, Tokens: tokens, "Then the text": prompt };
  const node = form("Is it used?", "Intervene", fields, false, [note], async () => {
    const probe = probes.find((probe) => named(probe) === label.value);
    const layers = layer.value === "best" ? null : layer.value === "all" ? "all" : [Number(layer.value)];
    const words = tokens.value.trim() && tokens.value.split(",").map((word) => word.trim());
    const options = { method: method.value, toward: toward.disabled ? null : toward.value, tokens: words, prompt: prompt.value, layers };
    await start({ analysis: "intervene", label: probe.label, on: probe.on, ...filled(options) });
  });
  label.onchange = () => {
    const newest = probes.find((probe) => named(probe) === label.value);
    const layers = probes.filter((probe) => probe.report === newest?.report).map((probe) => `${probe.layer}`);
    setOptions(layer, ["best", "all", ...layers]);
  };
  (method.onchange = () => (toward.disabled = method.value !== "push"))();
  node.offer = (listed) => {
    probes = listed.filter((probe) => probe.probe === "linear" && probe.on !== "images");
    setOptions(label, [...new Set(probes.map(named))]);
    label.onchange();
    const obstacle = !service.model_loaded ? "This runs the model: serve with --load-model." : probes.length ? "" : "Probe texts or words first.";
    note.textContent = obstacle;
    node.querySelector("button").disabled = Boolean(obstacle) || !service.may_write;
  };
  return node;
}

function form(title, action, fields, enabled, more, submit) {
  const grid = element("div", { className: "fields" }, ...Object.entries(fields).map(([name, control]) => field(name, control)));
  const node = element("form", { className: "card" }, element("h2", {}, title), grid, ...more, element("button", { disabled: !enabled }, action));
  node.onsubmit = (event) => (event.preventDefault(), reporting(submit)());
  return node;
}

export async function open(section, store, service) {
  stopFollowing();
  let timer, closed, waiting = new Set();
  stopFollowing = () => ((closed = true), clearTimeout(timer));
  const [jobs, shown, picker] = [element("ul", { className: "plain" }), element("div"), element("select", { name: "report", ariaLabel: "Report" })];
  const page = element("button", {}, "Full report");

  async function show() {
    const name = picker.value;
    picker.hidden = page.hidden = !name;
    const report = name && (await json(`${store.base}/reports/${name}`));
    if (name === picker.value) shown.replaceChildren(...(report ? results(report) : ["No results yet. Name a label, and start a probe."]));
  }

  async function list() {
    const [{ reports }, { probes }] = await Promise.all([json(`${store.base}/reports`), json(`${store.base}/probes`)]);
    const title = (report) => `${report.kind} ${report.findings[0].match(/['"](.*?)['"] (on|in) /)?.[1] ?? ""}, ${new Date(report.created).toLocaleString()}`;
    picker.replaceChildren(...reports.filter(({ kind }) => KINDS.includes(kind)).map((report) => new Option(title(report), report.name)));
    intervening.offer(probes);
    await show();
  }

  function jobItem(job) {
    const item = element("li", {}, `${job.analysis} ${job.options.label}: ${job.state}`);
    if (job.error) item.append(element("span", { className: "problem" }, job.error));
    if (!waiting.has(job.id)) return item;
    const cancel = reporting(() => request(`${store.base}/jobs/${job.id}`, { method: "DELETE" }));
    item.append(element("progress", job.total ? { max: job.total, value: job.done } : {}));
    item.append(element("button", { onclick: cancel, disabled: !service.may_write }, "Cancel"));
    return item;
  }

  async function follow() {
    const before = waiting;
    try {
      const own = (await json(`${store.base}/jobs`)).jobs.filter((job) => KINDS.includes(job.analysis));
      waiting = new Set(own.filter((job) => ["queued", "running"].includes(job.state)).map((job) => job.id));
      jobs.replaceChildren(...own.filter((job, at) => waiting.has(job.id) || (!at && job.state !== "done")).map(jobItem));
      if (own.some((job) => before.has(job.id) && job.state === "done")) await list();
    } finally {
      clearTimeout(timer);
      if (waiting.size && !closed) timer = setTimeout(reporting(follow), 1000);
    }
  }

  async function start(body) {
    waiting.add((await json(`${store.base}/jobs`, { body })).id);
    await follow();
  }

  const intervening = interveneForm(service, start);
  picker.onchange = reporting(show);
  page.onclick = reporting(() => viewReport(store, picker.value));
  const heading = element("div", { className: "row wrap" }, element("h2", {}, "Results"), picker, page);
  section.replaceChildren(
    element("div", {}, probeForm(store, service, start), intervening),
    element("div", { className: "card" }, heading, jobs, shown),
  );
  await Promise.all([list(), follow()]);
}
