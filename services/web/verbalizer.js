// The verbalizer's view: a state in words beside its anchors, and the prefixes that generate them.
import { element, json, labelled, quiet, request, row, setOptions, viewReport } from "./client.js";

const MAX_PHOTO_BYTES = 23 * 2 ** 20;
const CONTROLS = {
  best_of_k: "Best of K samples",
  shuffled_best_of_k: "Best of K for a shuffled vector",
  random_best_of_k: "Best of K random texts",
  greedy: "Greedy",
};
const ENTROPIES = { nats_own: "with its vector", nats_shuffled: "with a shuffled one", nats_none: "without a prefix" };

const button = (text, onclick, disabled = false) => element("button", { type: "button", onclick, disabled }, text);
const number = (name, value, max) => element("input", { id: `verbalizer-${name}`, type: "number", min: 1, max, value });

function select(name, values) {
  const control = element("select", { id: `verbalizer-${name}` });
  setOptions(control, values);
  return control;
}

/** A score as a bar on the scale from 0 to 1, with a mark at each anchor. */
function scored(score, anchors, ...description) {
  const scale = element("div", { className: "scale" }, element("div", { className: "bar", style: `width: ${100 * score}%` }));
  for (const [name, value] of Object.entries(anchors)) {
    scale.append(element("i", { className: name, title: `${name} ${value.toFixed(3)}`, style: `left: ${100 * value}%` }));
  }
  return element("li", {}, element("b", {}, score.toFixed(3)), scale, element("span", {}, ...description));
}

function described(found) {
  const { anchors, controls, samples } = found;
  const said = (name) => element("small", {}, samples[name.split("_")[0]] ?? "");
  const list = (id, items) => element("ul", { id, className: "plain scores" }, ...items);
  const present = (labels) => Object.entries(labels).filter(([name]) => name in controls);
  const nats = present(ENTROPIES).map(([name, label]) => `${controls[name].toFixed(3)} ${label}`);
  const key = Object.entries(anchors).map(([name, value]) => element("span", { className: `key ${name}` }, `${name} ${value.toFixed(3)}`));
  return [
    quiet(`Layer ${found.layer}, ${found.pooling}, centred on the ${found.source} of ${found.centre}${found.prefix ? `, prefix ${found.prefix}` : ""}.`),
    ...(samples.draft ? [quiet(`Draft: ${samples.draft}`)] : []),
    row("Anchors:", ...key),
    list("verbalizer-sentences", found.rows.map((one) => scored(one.score, anchors, one.text, element("small", {}, one.id ?? one.origin)))),
    element("h3", {}, "Controls"),
    list("verbalizer-controls", present(CONTROLS).map(([name, label]) => scored(controls[name], anchors, label.replace("K", found.k), said(name)))),
    ...(nats.length ? [element("p", {}, `The text's cross-entropy, in nats a token: ${nats.join(", ")}.`)] : []),
    ...found.notes.map(quiet),
  ];
}

/** Shows in `place` what the newest `work` returns, or why it failed. */
function showing(place) {
  let newest;
  return async (work) => {
    const turn = (newest = {});
    place.ariaBusy = "true";
    const nodes = await work().catch((error) => [element("p", { className: "problem" }, error.message)]);
    if (turn === newest) Object.assign(place, { ariaBusy: "false" }).replaceChildren(...nodes);
  };
}

function askingCard(store, service, settings) {
  const [shown, result] = [row(), element("div", { id: "verbalizer-result", role: "status" })];
  const show = showing(result);
  const centre = select("centre", [store.name, ...service.stores.filter((other) => other.name !== store.name && other.rows.images).map(({ name }) => name)]);
  const mode = select("mode", service.model_loaded ? ["retrieve", "generate", "seeded"] : ["retrieve"]);
  let query;
  const refresh = () => query && show(async () => {
    const { prefix, layer, pooling, k } = settings.values();
    const reading = mode.value === "retrieve" ? { layer, pooling } : { prefix };
    const body = { ...query, ...reading, mode: mode.value, k, centre: query.image || query.from === "images" ? centre.value : null };
    const found = await json(`${store.base}/verbalize`, { body });
    return [...(query.id && found.gold ? [element("p", {}, `“${found.gold}”`)] : []), ...described(found)];
  });
  const ask = async (given, ...description) => {
    query = given;
    shown.replaceChildren(...description);
    await refresh();
  };
  const askRandom = (side) => show(async () => {
    const offset = Math.floor(Math.random() * store.collections[side].rows);
    const [{ id }] = (await json(`${store.base}/${side}/rows?offset=${offset}&limit=1`)).rows;
    const image = element("img", { alt: "" });
    const thumbnail = side === "images" && request(`${store.base}/images/thumbnail?${new URLSearchParams({ id })}`);
    if (thumbnail) thumbnail.then(async (reply) => (image.src = URL.createObjectURL(await reply.blob())), () => image.remove());
    await ask({ id, from: side }, ...(thumbnail ? [image] : []), id);
  });
  const askPhoto = (file) => {
    if (file?.size > MAX_PHOTO_BYTES) return show(() => Promise.reject(new Error("The photo is larger than 23 MiB.")));
    const reader = new FileReader();
    reader.onload = () => ask({ image: reader.result }, element("img", { src: reader.result, alt: "" }), file.name);
    if (file) reader.readAsDataURL(file);
  };
  const kind = select("kind", service.model_loaded ? ["text", "id"] : ["id"]);
  const placeholder = service.model_loaded ? "Type a text or a stored id, or drop a photo here" : "A stored id. New texts, photos and generation need --load-model";
  const typed = element("input", { id: "verbalizer-text", type: "search", ariaLabel: "What to verbalize", placeholder });
  const photo = element("input", { id: "verbalizer-photo", type: "file", accept: "image/*", className: "unseen", onchange: () => askPhoto(photo.files[0]) });
  const form = element("form", { className: "row" }, kind, typed, element("button", {}, "Verbalize"), element("label", { className: "button" }, "Photo…", photo));
  form.onsubmit = (event) => (event.preventDefault(), typed.value.trim() && ask({ [kind.value]: typed.value }, `“${typed.value}”`));
  const controls = row(labelled("Mode", mode), ...settings.controls, labelled("Centre photos on", centre));
  controls.onchange = () => (settings.fix(mode.value !== "retrieve"), refresh());
  const sides = [["texts", "A stored text"], ["images", "A stored photo"]].filter(([side]) => side in store.collections);
  shown.id = "verbalizer-query";
  const card = element("section", { className: "card" }, element("h2", {}, "A state in words"), form);
  card.append(row(...sides.map(([side, label]) => button(label, () => askRandom(side)))), controls);
  card.append(quiet("A score of 1 is the same direction as the state, and 0.5 is unrelated. Layer 0 is the embeddings, L the output of block L."), shown, result);
  card.ondrop = (event) => (event.preventDefault(), event.stopPropagation(), askPhoto(event.dataTransfer.files[0]));
  return card;
}

function prefixCard(store, service, settings) {
  const outcome = element("div", { id: "verbalizer-outcome", role: "status" });
  const [bar, limit, queries] = [element("progress", { hidden: true }), number("limit", 5000, 1e8), number("queries", 100, 1000)];
  const drafts = element("input", { id: "verbalizer-drafts", type: "checkbox" });
  const pause = Object.assign(button("Pause", () => (pause.hidden = true)), { hidden: true });
  const locked = !(service.model_loaded && service.may_write);
  const openReport = (name) => () => viewReport(store, name);
  const start = (work) => async () => {
    [train.disabled, evaluate.disabled, bar.hidden] = [true, true, false];
    bar.removeAttribute("value");
    await showing(outcome)(async () => {
      const report = await work();
      if (!report.findings) return [quiet("Paused. The same settings go on from here.")];
      await settings.reload(report.settings.prefix);
      return [element("ul", {}, ...report.findings.map((text) => element("li", {}, text))), button("Open the report", openReport(report.name))];
    });
    [train.disabled, evaluate.disabled, bar.hidden, pause.hidden] = [false, false, true, true];
  };
  const train = button("Train a prefix", start(async () => {
    const { layer, pooling } = settings.values();
    const body = { layer, pooling, drafts: drafts.checked, limit: limit.valueAsNumber, seconds: 10 };
    for (pause.hidden = false; ; ) {
      const reply = await json(`${store.base}/verbalizer/train`, { body });
      if (reply.findings || pause.hidden || !bar.isConnected) return reply;
      Object.assign(bar, { max: reply.total, value: reply.done });
    }
  }), locked);
  const evaluate = button("Evaluate", start(() => {
    const { prefix, layer, pooling, k } = settings.values();
    return json(`${store.base}/verbalizer/eval`, { body: { ...(prefix ? { prefix } : { layer, pooling }), k, queries: queries.valueAsNumber } });
  }), locked);
  return element(
    "section", { className: "card" }, element("h2", {}, "Soft prefixes"),
    quiet(locked ? "Training and evaluation need --load-model and the right to write." : "Generation needs a prefix, trained on this store's texts at the layer chosen above."),
    row(train, labelled("on at most", limit), "texts", labelled("with drafts", drafts)),
    row(evaluate, labelled("on at most", queries), "unseen texts", bar, pause), outcome,
  );
}

/** The controls that both cards read. While a prefix is in use, it fixes the layer and the pooling. */
function sharedSettings(store) {
  const [prefix, layer, pooling, k] = [select("prefix", []), select("layer", ["default", ...store.layers]), select("pooling", ["last", "mean"]), number("k", 32, 256)];
  return {
    controls: [labelled("Layer", layer), labelled("Pooling", pooling), labelled("Prefix", prefix), labelled("K", k)],
    values: () => ({ prefix: prefix.value || null, layer: layer.selectedIndex ? Number(layer.value) : null, pooling: pooling.value, k: k.valueAsNumber }),
    fix: (fixed) => (layer.disabled = pooling.disabled = fixed),
    async reload(chosen) {
      const { prefixes } = await json(`${store.base}/verbalizer/prefixes`);
      setOptions(prefix, prefixes.map(({ name }) => name));
      prefix.parentNode.hidden = !prefixes.length;
      if (chosen) prefix.value = chosen;
    },
  };
}

export async function open(section, store, service) {
  if (section.dataset.store === store.base) return;
  section.dataset.store = store.base;
  if (!("texts" in store.collections)) return section.replaceChildren(quiet("The verbalizer needs a store with texts."));
  const settings = sharedSettings(store);
  section.replaceChildren(askingCard(store, service, settings), prefixCard(store, service, settings));
  await settings.reload();
}
