// Requests to the service, and DOM helpers. Users' text only ever becomes text nodes and attribute values.

export const $ = (id) => document.getElementById(id);
export const hasToken = () => Boolean(sessionStorage.getItem("token"));

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const labelled = (name, control) => element("label", {}, `${name} `, control);
export const row = (...children) => element("div", { className: "row wrap" }, ...children);
export const quiet = (text) => element("p", { className: "quiet" }, text);

export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function setOptions(select, values) {
  const before = select.value;
  select.replaceChildren(...values.map((value) => new Option(value, value)));
  if (values.includes(before)) select.value = before;
}

export async function request(path, { body, ...options } = {}) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem("token")}` } : {};
  if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  const reply = await fetch(path, { ...options, headers: { ...headers, "Content-Type": "application/json" } });
  if (reply.ok) return reply;
  if (reply.status === 401) $("login").hidden = false;
  const { detail } = await reply.json().catch(() => ({ detail: reply.statusText }));
  throw Object.assign(new Error(detail), { status: reply.status });
}

export const json = async (...parts) => (await request(...parts)).json();

export async function viewReport(store, name) {
  $("viewer").querySelector("iframe").srcdoc = await (await request(`${store.base}/reports/${name}/html`)).text();
  $("viewer").showModal();
}

/** An event handler that shows its failure at the top of the page. */
export const reporting = (work) => async (...parts) => {
  try {
    $("problem").hidden = true;
    await work(...parts);
  } catch (error) {
    Object.assign($("problem"), { hidden: error.status === 401 && !hasToken(), textContent: error.message });
  }
};

export function start(work) {
  $("login").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", $("token").value.trim());
    $("login").hidden = true;
    reporting(work)();
  };
  reporting(work)();
}
