// Held-out R@1 by layer, a line for each probe.
import { $, element, shape } from "./client.js";

const COLOURS = { cosine: "#0072b2", infonce: "#d55e00", cca: "#009e73", fused: "#cc79a7" };
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [560, 300, 42, 12, 10, 36];

function axes(x, y, depth, top) {
  const parts = [shape("text", { x: x(depth / 2), y: HEIGHT - 3, "text-anchor": "middle" }, "layer")];
  for (let step = 0; step <= 4; step++) {
    const value = (top * step) / 4;
    parts.push(shape("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value), stroke: "#e8ebf0" }));
    parts.push(shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, value.toFixed(2)));
  }
  for (let layer = 0; layer <= depth; layer += Math.ceil(depth / 12) || 1) {
    parts.push(shape("text", { x: x(layer), y: HEIGHT - BOTTOM + 15, "text-anchor": "middle" }, layer));
  }
  return parts;
}

export function drawProfile(rows, { depth, pooling, layer, onPick }) {
  const top = Math.ceil(Math.max(0.04, ...rows.map((row) => row.r1_high)) * 25) / 25;
  const x = (value) => LEFT + (value / (depth || 1)) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - TOP - BOTTOM);
  const points = (some, key) => some.map((row) => `${x(row.layer)},${y(row[key])}`).join(" ");
  const level = (value, stroke, dashes) =>
    shape("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value), stroke, "stroke-dasharray": dashes });
  const parts = [...axes(x, y, depth, top), level(rows[0].chance_r1, "#1c2430", "1 3")];
  const legend = [];
  for (const [probe, colour] of Object.entries(COLOURS)) {
    const own = rows.filter((row) => row.probe === probe && (probe === "fused" || row.pooling === pooling));
    if (!own.length) continue;
    const isVoid = own.every((row) => row.void);
    legend.push(element("span", { style: `color: ${colour}` }, `━ ${probe}${isVoid ? " (void)" : ""}`));
    if (probe === "fused") {
      parts.push(level(own[0].r1, colour, "6 3"));
      continue;
    }
    const band = `${points(own, "r1_low")} ${points([...own].reverse(), "r1_high")}`;
    parts.push(shape("polygon", { points: band, fill: colour, opacity: 0.12, "pointer-events": "none" }));
    parts.push(shape("polyline", { points: points(own, "r1"), fill: "none", stroke: colour, "stroke-width": 2 }));
    for (const row of own) {
      const title = shape("title", {}, `${probe}, layer ${row.layer}: R@1 ${row.r1.toFixed(3)}`);
      const dot = shape("circle", { cx: x(row.layer), cy: y(row.r1), r: 3, fill: colour }, title);
      dot.onclick = () => onPick(row);
      parts.push(dot);
    }
  }
  if (layer !== null) {
    parts.unshift(shape("line", { x1: x(layer), x2: x(layer), y1: TOP, y2: y(0), stroke: "#1d5fd6", opacity: 0.5 }));
  }
  const label = "Held-out R@1 by layer and probe";
  $("chart").replaceChildren(shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label }, ...parts));
  $("legend").replaceChildren(...legend, element("span", {}, "┈ chance"));
}
