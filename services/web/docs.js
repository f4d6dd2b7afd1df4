// The OpenAPI document, rendered without scripts from other hosts.
import { $, element, json, start } from "./client.js";

start(async () => {
  const spec = await json("openapi.json");
  const resolve = (schema) => (schema.$ref ? spec.components.schemas[schema.$ref.split("/").at(-1)] : schema);

  function type(given) {
    const schema = resolve(given);
    if (schema.anyOf) return schema.anyOf.filter((one) => one.type !== "null").map(type).join(" or ");
    if (schema.enum || schema.const) return (schema.enum ?? [schema.const]).map((value) => `"${value}"`).join(" | ");
    return schema.items ? `list of ${type(schema.items)}` : schema.type ?? "any";
  }

  function fields(title, entries) {
    const row = ([name, schema, required]) => {
      const usual = schema.default === undefined ? "" : ` Default: ${JSON.stringify(schema.default)}.`;
      const cells = [element("code", {}, name + (required ? " *" : "")), type(schema), (schema.description ?? "") + usual];
      return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
    };
    return entries.length ? [element("h3", {}, title), element("table", {}, ...entries.map(row))] : [];
  }

  const model = (title, content) => {
    const given = content?.["application/json"]?.schema;
    return (given?.oneOf ?? (given ? [given] : [])).map(resolve).flatMap((schema) => [
      ...fields(title, Object.entries(schema.properties ?? {}).map(([name, one]) => [name, one, schema.required?.includes(name)])),
      ...(schema.examples ?? []).map((example) => element("pre", {}, JSON.stringify(example))),
    ]);
  };

  const operations = Object.entries(spec.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, { description, parameters = [], requestBody, responses }]) =>
      element(
        "details",
        { className: "card" },
        element("summary", {}, element("b", {}, `${method.toUpperCase()} ${path}`), element("div", {}, description)),
        ...fields("Parameters", parameters.map(({ name, schema, required }) => [name, schema, required])),
        ...model("Body", requestBody?.content),
        ...model("Reply", (responses[200] ?? responses[202]).content),
      ),
    ),
  );
  $("routes").replaceChildren(element("p", {}, `${spec.info.description} * marks what is required.`), ...operations);
});
