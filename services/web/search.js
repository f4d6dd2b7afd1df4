// The search panel: the query, the head and layer controls, and the pictures found.
import { $, element, json, request, setOptions } from "./client.js";
import { showSnippets } from "./snippets.js";

const SHOWN = 12;
const MAX_PHOTO_BYTES = 23 * 2 ** 20;
const pictures = new Map();
let store, heads, onChange, query, offset, latest, shownLayer;

export const chosenLayer = () => ($("head").value === "fused" ? null : layers()[$("layer").valueAsNumber]);

function layers() {
  const fitted = heads.filter((head) => head.probe === $("head").value && head.pooling === $("pooling").value);
  return $("head").value === "cosine" || !fitted.length ? store.layers : fitted.map((h) => h.layer).sort((a, b) => a - b);
}

/** Move the controls to a probe, at the nearest layer that it has. */
export function choose({ probe, layer, pooling }) {
  if (probe) $("head").value = probe;
  if (pooling) $("pooling").value = pooling;
  const distances = layers().map((number) => Math.abs(number - (layer ?? store.layers.at(-1))));
  $("layer").max = distances.length - 1;
  $("layer").value = distances.indexOf(Math.min(...distances));
  return refresh();
}

export function useStore(info, saved, changed) {
  const same = store?.base === info.base;
  [store, heads, onChange] = [info, saved, changed];
  if (!same) [query, offset] = [null, 0];
  setOptions($("head"), [...new Set(["cosine", ...heads.map((head) => head.probe)])]);
  setOptions($("gallery"), ["images", "texts"].filter((side) => side in store.collections));
  return choose(heads.find((head) => head.default) ?? {});
}

/** Fetched, as an <img> cannot send the token. */
function picture(id) {
  const image = element("img", { alt: "" });
  const path = `${store.base}/images/thumbnail?${new URLSearchParams({ id })}`;
  if (!pictures.has(path)) pictures.set(path, request(path).then(async (reply) => URL.createObjectURL(await reply.blob())));
  pictures.get(path).then((url) => (image.src = url), () => pictures.delete(path));
  return image;
}

function hit(row, side) {
  const photo = side === "images" ? row.id : row.image_id;
  const shown = () => (photo && "images" in store.collections ? [picture(photo)] : []);
  const lead = [row.score?.toFixed(3), row.text, row.status === "ok" ? "" : row.status].filter(Boolean).join("  ");
  const button = element("button", { className: "hit", title: row.id }, ...shown());
  button.append(element("span", {}, lead, element("small", {}, row.id)));
  button.onclick = () => ask({ id: row.id, from: side }, ...(side === "images" ? shown() : []), row.text ?? row.id);
  return button;
}

function ask(given, ...description) {
  query = given;
  const clear = element("button", { onclick: () => ((query = null), refresh()) }, "Clear");
  $("query").replaceChildren(...description, clear);
  return refresh();
}

async function find(side, search, signal) {
  if (!search) {
    const { rows, total } = await json(`${store.base}/${side}/rows?offset=${offset}&limit=${SHOWN}`, { signal });
    [$("previous").disabled, $("next").disabled] = [offset === 0, offset + SHOWN >= total];
    return [rows, `${side} ${offset + 1} to ${offset + rows.length} of ${total}. Click one to see its neighbours.`];
  }
  const found = await json(`${store.base}/search`, { body: search, signal });
  const notes = [`The nearest of ${found.searched} ${side}, by ${found.head}.`];
  if (!found.exact) notes.push(`Through an index with recall@10 ${found.recall.toFixed(3)}.`);
  if (found.skipped) notes.push(`${found.skipped} failed or unfinished rows were not searched.`);
  if (found.void) notes.push("This head is void: it did not beat the cosine probe.");
  return [found.results, notes.join(" ")];
}

async function refresh() {
  const [side, layer, pooling] = [$("gallery").value, chosenLayer(), $("pooling").value];
  const search = query && { ...query, in: side, head: $("head").value, k: SHOWN, ...(layer === null ? {} : { layer, pooling }) };
  $("layer-number").value = (shownLayer = layer) ?? "(several)";
  [$("query").hidden, $("pager").hidden] = [!query, Boolean(query)];
  onChange();
  latest?.abort();
  const { signal } = (latest = new AbortController());
  $("results").ariaBusy = "true";
  let [rows, note, className] = [[], "", "quiet"];
  try {
    [rows, note] = await find(side, search, signal);
  } catch (error) {
    [note, className] = [error.message, "problem"];
  }
  if (signal.aborted) return;
  Object.assign($("search-note"), { textContent: note, className });
  Object.assign($("results"), { className: side, ariaBusy: "false" }).replaceChildren(...rows.map((row) => hit(row, side)));
  const ids = rows.map((row) => row.id);
  showSnippets(store.base, { collection: side, layer: layer ?? store.layers.at(-1), pooling, ids, search });
}

function askPhoto(file) {
  if (!file) return;
  if (file.size > MAX_PHOTO_BYTES) {
    return Object.assign($("search-note"), { textContent: "The photo is larger than 23 MiB.", className: "problem" });
  }
  const reader = new FileReader();
  reader.onload = () => ask({ image: reader.result }, element("img", { src: reader.result, alt: "" }), file.name);
  reader.readAsDataURL(file);
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if ($("text").value.trim()) ask({ text: $("text").value }, `“${$("text").value}”`);
};
$("photo").onchange = () => askPhoto($("photo").files[0]);
document.ondragover = (event) => (event.preventDefault(), $("search").classList.add("dropping"));
document.ondragleave = () => $("search").classList.remove("dropping");
document.ondrop = (event) => (event.preventDefault(), document.ondragleave(), askPhoto(event.dataTransfer.files[0]));
$("head").onchange = $("pooling").onchange = () => choose({ layer: shownLayer });
$("gallery").onchange = () => ((offset = 0), refresh());
$("previous").onclick = () => ((offset -= SHOWN), refresh());
$("next").onclick = () => ((offset += SHOWN), refresh());
$("layer").oninput = () => {
  if ($("head").value !== "fused") return refresh();
  choose({ probe: "cca", layer: store.layers[$("layer").valueAsNumber] }); // fused has no one layer to move
};
