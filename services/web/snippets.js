// The xarray and curl lines for what is shown.
import { $, hasToken } from "./client.js";

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const python = JSON.stringify;

export function showSnippets(base, { collection, layer, pooling, ids, search }) {
  const url = new URL(base, location.href).href;
  const options = hasToken() ? ', storage_options={"headers": {"Authorization": "Bearer " + os.environ["LAYERTAP_TOKEN"]}}' : "";
  $("xarray").textContent = [
    `import ${hasToken() ? "os, " : ""}xarray`,
    `ds = xarray.open_zarr(${python(`${url}/zarr`)}, group=${python(collection)}${options})`,
    `states = ds[${python(collection === "texts" ? pooling : "mean")}].sel(layer=${layer})`,
  ].join("\n");
  const curl = `curl${hasToken() ? ' -H "Authorization: Bearer $LAYERTAP_TOKEN"' : ""}`;
  const post = (path) => `${curl} ${shell(`${url}/${path}`)} -H 'Content-Type: application/json'`;
  if (!search) {
    $("curl").textContent = `${post(`${collection}/features`)} -d ${shell(JSON.stringify({ ids: ids.slice(0, 1), layer }))}`;
  } else if (search.image) {
    const rest = shell(`",${JSON.stringify({ ...search, image: undefined }).slice(1)}`);
    $("curl").textContent = `(printf %s '{"image":"'; base64 < PHOTO | tr -d '\\n'; printf %s ${rest}) | ${post("search")} -d @-`;
  } else {
    $("curl").textContent = `${post("search")} -d ${shell(JSON.stringify(search))}`;
  }
}

for (const button of document.querySelectorAll("[data-copy]")) {
  const label = button.textContent;
  button.onclick = async () => {
    // Browsers offer the clipboard only on localhost and https; elsewhere the selection is ready for Ctrl-C.
    getSelection().selectAllChildren($(button.dataset.copy));
    await navigator.clipboard?.writeText($(button.dataset.copy).textContent);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = label), 1200);
  };
}
