// The lens: a film of a text, a conversation or a stored row, and the word-span experiment.
import { $, element, json, labelled, quiet, reporting, row, viewReport } from "./client.js";

const SHADES = [1, 8, 30, 100, 1000, Infinity];
const shade = (rank) => `s${SHADES.findIndex((limit) => rank <= limit)}`;
const visible = (token) => token.replaceAll("\n", "↵").replace(/^ /, "·");
const split = (text, separator) => text.split(separator).map((part) => part.trim()).filter(Boolean);
const findings = (lines) => element("ul", {}, ...lines.map((line) => element("li", {}, line)));
const choice = (id, pairs) => element("select", { id }, ...pairs.map(([value, text]) => new Option(text, value)));

function table(rows, names) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, String(cell ?? ""))));
  const lines = [line("th", names.map((name) => name.replaceAll("_", " "))), ...rows.map((each) => line("td", names.map((name) => each[name])))];
  return element("div", { className: "lens-scroll" }, element("table", { className: "lens-table" }, ...lines));
}

/** Layers down the side, the deepest on top. `cell(layer index, token index)` gives its text, rank and details. */
function grid(layers, tokens, cell, marked = () => false) {
  const details = element("p", { className: "lens-details", role: "status" }, "Hover over a cell.");
  const head = tokens.map((token, at) => element("th", { className: marked(at) ? "tail" : "" }, element("span", {}, visible(token))));
  const lines = layers.map((layer, index) =>
    element("tr", {}, element("th", {}, String(layer)), ...tokens.map((token, at) => {
      const { text = "", rank, about } = cell(index, at);
      const onpointerenter = () => (details.textContent = `Layer ${layer} at “${visible(token)}”: ${about()}`);
      return element("td", { className: shade(rank), onpointerenter }, visible(text));
    })),
  );
  const cells = element("table", { className: "lens-grid" }, element("thead", {}, element("tr", {}, element("th", {}, "layer"), ...head)), ...lines.reverse());
  const key = SHADES.map((limit, at) => element("span", { className: `key s${at}` }, ["rank 1", `to ${limit}`, "worse"][at && (limit === Infinity ? 2 : 1)]));
  return element("div", {}, element("div", {}, ...key), details, element("div", { className: "lens-scroll" }, cells));
}

function film(reading) {
  const byCell = (rows) => Map.groupBy(rows, ({ layer, position }) => `${layer} ${position}`);
  const [tops, tracked] = [byCell(reading.rows), byCell(reading.track)];
  const cell = (index, at) => {
    const [top, words = [], deepest] = [[tops, index], [tracked, index], [tops, -1]].map(([cells, which]) => cells.get(`${reading.layers.at(which)} ${reading.positions[at]}`));
    const rank = tracked.size ? Math.min(...words.map((word) => word.rank)) : (top.find((each) => each.token_id === deepest[0].token_id)?.rank ?? Infinity);
    const about = () => [top.map((each) => visible(each.token)).join("  "), ...words.map((word) => `${word.word} ${word.rank}`)].join(" | ");
    return { text: top[0].token, rank, about };
  };
  const [first, last] = reading.residence?.tail ?? [];
  return [
    ...reading.conversation.map((turn) => element("p", { className: "lens-turn" }, element("b", {}, `${turn.role}: `), turn.content)),
    quiet(`Each cell's top token, shaded by ${tracked.size ? "the best tracked word's rank" : "where its top 8 has the deepest layer's top token"}.`),
    grid(reading.layers, reading.positions.map((position) => reading.tokens[position].token), cell, (at) => first <= reading.positions[at] && reading.positions[at] <= last),
    findings(reading.findings),
    reading.residence ? table(reading.residence.words, ["word", "listed", "rank", "layer", "position", "held"]) : "",
    reading.scan.length ? element("details", {}, element("summary", {}, "The tracked words' best cells"), table(reading.scan, ["word", "rank", "layer", "position", "token", "on_word", "before_word"])) : "",
  ];
}

function heatMap(map) {
  const cell = (index, at) => {
    const ranks = Object.entries(map.ranks).map(([word, layers]) => ({ word, rank: layers[index][at], listed: map.listed.includes(word) }));
    const about = () => [`top ${visible(map.top[index][at])}`, ...ranks.map(({ word, rank, listed }) => `${word} ${rank}${listed ? "" : " (control)"}`)].join(" | ");
    return { rank: Math.min(...ranks.filter((word) => word.listed).map((word) => word.rank)), about };
  };
  return grid(map.layers, map.tokens, cell, (at) => map.tail[0] <= map.positions[at] && map.positions[at] <= map.tail[1]);
}

function spanResults(report, store) {
  const trial = choice("span-trial", report.rows.map((each, at) => [at, `k = ${each.k}, order ${each.order}`]));
  const map = element("div", { className: "lens-heat" });
  (trial.onchange = () => map.replaceChildren(heatMap(report.maps[trial.value])))();
  const onclick = reporting(() => viewReport(store, report.name));
  return [
    findings(report.findings),
    table(report.rows, report.columns),
    row(labelled("Trial", trial), report.name ? element("button", { type: "button", onclick }, "Open the saved report") : ""),
    quiet("The best rank of any list word. The tail's tokens are yellow."),
    map,
  ];
}

/** A form whose button fills the results below it. */
function card(id, title, action, enabled, inputs, results) {
  const [button, output] = [element("button", { disabled: !enabled }, action), element("div", { id: `${id}-results` })];
  const run = reporting(async () => {
    Object.assign(button, { disabled: true, textContent: "Running…" });
    try {
      output.replaceChildren(...(await results()));
    } finally {
      Object.assign(button, { disabled: false, textContent: action });
    }
  });
  const onsubmit = (event) => (event.preventDefault(), run());
  return element("section", { className: "card" }, element("h2", {}, title), element("form", { id, onsubmit }, ...inputs, button), output);
}

function readCard(store, enabled, through) {
  const stored = Object.keys(store.collections).map((name) => [name, `Stored ${name}, an id a line`]);
  const kind = choice("lens-kind", [["text", "A text"], ["conversation", "A conversation, a user's turn a line"], ...stored]);
  const input = element("textarea", { id: "lens-input", rows: 3, required: true, ariaLabel: "What to read", value: "The capital of France is" });
  const lists = ["track", "hold", "controls"].map((name) => element("input", { id: `lens-${name}`, placeholder: "word, word" }));
  const from = element("input", { id: "lens-from", type: "number", value: 0 });
  const fields = row(...["Track", "List to hold", "Its controls"].map((name, at) => labelled(name, lists[at])), labelled("From position", from));
  return card("lens-read", "Read", "Read", enabled, [row(labelled("Of", kind)), input, fields], async () => {
    const [lines, [track, hold, controls]] = [split(input.value, "\n"), lists.map((list) => split(list.value, ","))];
    const what = { text: { text: input.value }, conversation: { conversation: lines } }[kind.value] ?? { ids: lines, collection: kind.value };
    const body = { ...what, ...through(), film: Number(from.value), track, scan: track, hold, controls };
    return film(await json(`${store.base}/lens/read`, { body }));
  });
}

function spanCard(store, enabled, through) {
  const ks = element("input", { id: "span-ks", placeholder: "2, 3, 4, 5, 6" });
  const pool = element("textarea", { id: "span-words", rows: 4, placeholder: "oak = tree\ntrout = fish" });
  const [instruction, question] = ["Remember {items}. Reply only READY.", "Which was the {property}?"].map((placeholder) => element("textarea", { rows: 1, placeholder }));
  const own = element("details", {}, element("summary", {}, "Your own words and wording"), labelled("A word = its property, on each line", pool), labelled("Instruction", instruction), labelled("Question", question));
  const about = quiet("The model is given lists to hold, in three orders, and is then asked for one word. On a CPU this takes minutes.");
  return card("lens-span", "Word span", "Run the experiment", enabled, [about, row(labelled("List lengths", ks)), own], async () => {
    const pairs = split(pool.value, "\n").map((line) => line.match(/^(.*?)\s*(?:=\s*(.*))?$/).slice(1).map((part) => part ?? ""));
    const body = { ...through(), instruction: instruction.value || null, question: question.value || null };
    Object.assign(body, { ks: ks.value.trim() ? split(ks.value, ",") : null, words: pairs.length ? Object.fromEntries(pairs) : null });
    return spanResults(await json(`${store.base}/lens/span`, { body }), store);
  });
}

export async function open(section, store, service) {
  if (section.dataset.store !== store.base) {
    section.dataset.store = store.base;
    const through = () => ({ lens: $("lens-name").value || null });
    section.replaceChildren(
      row(labelled("Lens", choice("lens-name", [["", "logit"]]))),
      quiet(service.model_loaded ? "Layer 0 is the embeddings, L the output of block L, and the last follows the final norm." : "The lens runs the model: restart the service with --load-model."),
      readCard(store, service.model_loaded, through),
      spanCard(store, service.model_loaded, through),
    );
  }
  const select = $("lens-name");
  const known = [...select.options].map((option) => option.value);
  const { lenses } = await json(`${store.base}/lenses`);
  select.append(...lenses.filter((name) => !known.includes(name)).map((name) => new Option(`Jacobian: ${name}`, name)));
}
