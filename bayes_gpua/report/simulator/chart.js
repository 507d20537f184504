// A line chart with an interval band, drawn as SVG at the width of its container.

const CHART = { height: 220, left: 58, right: 16, top: 12, bottom: 44 };

// Returns the smallest of 1, 2 or 5 times a power of ten that is at least `value`.
function roundStep(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return Number(([1, 2, 5, 10].find((x) => x * power >= value * (1 - 1e-9)) * power).toPrecision(1));
}

function listTicks(low, high) {
  const step = roundStep((high - low || 1) / 5);
  const first = Math.floor(low / step);
  const count = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return Array.from({ length: count }, (_, i) => (first + i) * step);
}

// `points` are [x, estimate, lower, upper]. `current` is the x to mark.
function drawChart(svg, points, current, formatValue) {
  const addShape = (name, attributes, text = "") => {
    const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, name));
    for (const [key, value] of Object.entries(attributes)) shape.setAttribute(key, value);
    shape.textContent = text;
  };
  const { height, left, right, top, bottom } = CHART;
  const width = svg.parentElement.clientWidth;
  const values = points.flatMap((point) => point.slice(1));
  const ticks = listTicks(Math.min(0, ...values), Math.max(0, ...values));
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const scaleX = (x) => left + ((x - first) / (last - first)) * (width - left - right);
  const scaleY = (y) => top + ((ticks.at(-1) - y) / (ticks.at(-1) - ticks[0])) * (height - top - bottom);
  const listPoints = (column) => points.map((point) => `${scaleX(point[0])},${scaleY(point[column])}`);

  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (const tick of ticks) {
    const y = scaleY(tick);
    addShape("line", { class: "grid", x1: left, x2: width - right, y1: y, y2: y });
    addShape("text", { x: left - 8, y: y + 4, "text-anchor": "end" }, formatValue(tick));
  }
  const centered = { y: height - bottom + 18, "text-anchor": "middle" };
  for (const tick of listTicks(first, last).filter((x) => x >= first && x <= last)) {
    addShape("text", { ...centered, x: scaleX(tick) }, formatNumber(tick));
  }
  const priceName = data.attributes[data.price].name;
  addShape("text", { ...centered, x: scaleX((first + last) / 2), y: height - 6 }, priceName);
  addShape("polygon", { class: "band", points: [...listPoints(2), ...listPoints(3).reverse()].join(" ") });
  addShape("polyline", { class: "line", points: listPoints(1).join(" ") });
  const marked = points.find((point) => point[0] === current);
  addShape("circle", { class: "marker", cx: scaleX(current), cy: scaleY(marked[1]), r: 5 });
}
