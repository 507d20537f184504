// The page's state and controls. Labels enter the document only as text.

const CURVE_POINT_COUNT = 7;
const isAdditive = data.partWorths !== null;
const getElement = (id) => document.getElementById(id);
const createFormat = (options) => new Intl.NumberFormat("en", options).format;
const formatNumber = createFormat({ maximumSignificantDigits: 6 });
const formatShare = createFormat({ style: "percent", minimumFractionDigits: 1 });
const formatAmount = createFormat({ maximumFractionDigits: 0, maximumSignificantDigits: 3, roundingPriority: "morePrecision" });
const formatShareTick = createFormat({ style: "percent", maximumSignificantDigits: 2 });
const formatAmountTick = createFormat({ notation: "compact", maximumSignificantDigits: 3 });
const formatInterval = ([, lower, upper], format) => `${format(lower)} to ${format(upper)}`;

let products = [];
let focalProduct = null;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createBaseProducts() {
  return data.products.map(({ name, levels, isOwned }) => ({
    name,
    isOwned,
    isOffered: true,
    cost: 0,
    levels: levels.map((x, i) => (data.attributes[i].isContinuous ? data.attributes[i].numbers[x] : x)),
  }));
}

function replaceProduct(product, changes) {
  return products.map((x) => (x === product ? { ...x, ...changes } : x));
}

function replaceLevel(product, index, level) {
  return replaceProduct(product, { levels: product.levels.with(index, level) });
}

// A valid entry applies at once. An invalid one is corrected when the field loses focus.
function bindNumberInput(input, getValue, setValue) {
  const [min, max] = [input.min || -Infinity, input.max || Infinity].map(Number);
  const applyValue = (value) => {
    if (value === getValue()) return;
    setValue(value);
    update();
  };
  input.value = getValue();
  input.oninput = () => {
    if (input.valueAsNumber >= min && input.valueAsNumber <= max) applyValue(input.valueAsNumber);
  };
  input.onchange = () => {
    if (Number.isFinite(input.valueAsNumber)) applyValue(Math.min(Math.max(input.valueAsNumber, min), max));
    input.value = getValue();
  };
  return input;
}

function createLevelControl(product, index) {
  const { isContinuous, labels, numbers } = data.attributes[index];
  const setLevel = (level) => (product.levels[index] = level);
  if (isContinuous) {
    const [min, max] = [numbers[0], numbers.at(-1)];
    const input = createElement("input", { type: "number", min, max, step: roundStep((max - min || 1) / 50) });
    return bindNumberInput(input, () => product.levels[index], setLevel);
  }
  const select = createElement("select", {}, ...labels.map((label, i) => new Option(label, i)));
  select.selectedIndex = product.levels[index];
  select.onchange = () => {
    setLevel(select.selectedIndex);
    update();
  };
  return select;
}

function createCard(product) {
  const card = getElement("card").content.firstElementChild.cloneNode(true);
  const find = (name) => card.querySelector(`.${name}`);
  product.card = card;
  product.controls = data.attributes.map((_, index) => createLevelControl(product, index));
  const createField = ({ name }, i) => createElement("label", {}, createElement("span", {}, name), product.controls[i]);
  find("fields").prepend(...data.attributes.map(createField));
  find("name").value = product.name;
  find("name").oninput = (event) => {
    product.name = event.target.value;
    update();
  };
  if (find("owned")) {
    find("owned").checked = product.isOwned;
    find("owned").onchange = (event) => {
      product.isOwned = event.target.checked;
      update();
    };
  }
  if (find("cost")?.tagName === "INPUT") bindNumberInput(find("cost"), () => product.cost, (x) => (product.cost = x));
  find("toggle").onclick = () => {
    product.isOffered = !product.isOffered;
    if (isAdditive) {
      products = products.filter((x) => x.isOffered);
      card.remove();
    }
    update();
    if (isAdditive) getElement("add").focus();
  };
  return card;
}

function updateCard(product, share) {
  const find = (name) => product.card.querySelector(`.${name}`);
  const toggled = replaceProduct(product, { isOffered: !product.isOffered });
  const action = product.isOffered ? "Remove" : "Add";
  product.card.ariaLabel = product.name;
  product.card.classList.toggle("removed", !product.isOffered);
  product.card.classList.toggle("rival", !product.isOwned);
  find("result").textContent = share ? `Share ${formatShare(share[0])}` : "Not on offer";
  Object.assign(find("toggle"), { textContent: action, ariaLabel: `${action} ${product.name}` });
  find("toggle").disabled = !toggled.some((x) => x.isOffered) || !engine.hasScenario(toggled);
  if (find("cost")?.tagName === "OUTPUT") find("cost").value = formatNumber(computeCost(product));
  for (const [index, control] of product.controls.entries()) {
    control.disabled = !product.isOffered;
    for (const option of isAdditive ? [] : control.options) {
      option.disabled = !engine.hasScenario(replaceLevel(product, index, option.index));
    }
  }
}

function createRow(heading, ...cells) {
  const createCell = (x) => createElement("td", { className: typeof x === "string" ? "number" : "plot" }, x);
  return createElement("tr", {}, createElement("th", { scope: "row" }, heading), ...cells.map(createCell));
}

function createShareRow(name, kind, share, maximum) {
  const [estimate, lower, upper] = share.map((x) => (100 * x) / maximum);
  const bar = createElement("div", { className: `bar ${kind}`, style: `width: ${estimate}%` });
  const whisker = createElement("div", { className: "whisker", style: `left: ${lower}%; width: ${upper - lower}%` });
  const track = createElement("div", { className: "track", ariaHidden: "true" }, bar, whisker);
  const row = createRow(name, track, formatShare(share[0]), formatInterval(share, formatShare));
  Object.assign(row.dataset, { share: share[0], lower: share[1], upper: share[2] });
  return row;
}

function listCurveLevels(current) {
  const { isContinuous, numbers, knots } = data.attributes[data.price];
  if (!isContinuous) return [...numbers.keys()];
  const step = (numbers.at(-1) - numbers[0]) / (CURVE_POINT_COUNT - 1);
  const grid = Array.from({ length: CURVE_POINT_COUNT }, (_, i) => Number((numbers[0] + i * step).toPrecision(6)));
  return [...new Set([...(knots.length > 2 ? knots : grid), current])].sort((a, b) => a - b);
}

function updateCurve(offered, segment, scaleProfit) {
  if (!offered.includes(focalProduct)) focalProduct = offered.find((x) => x.isOwned) ?? offered[0];
  const [position, level] = [offered.indexOf(focalProduct), focalProduct.levels[data.price]];
  const select = getElement("focal");
  select.replaceChildren(...offered.map((x, i) => new Option(x.name, i, false, i === position)));
  select.onchange = () => {
    focalProduct = offered[select.selectedIndex];
    update();
  };
  const points = listCurveLevels(level).flatMap((x) => {
    const result = engine.simulate(replaceLevel(focalProduct, data.price, x), segment);
    const price = getNumber(data.price, x);
    return result ? [{ price, share: result.shares[position], profit: scaleProfit(result.profit) }] : [];
  });
  getElement("curves").hidden = points.length < 2;
  getElement("no-curve").hidden = points.length > 1;
  if (points.length < 2) return;
  for (const [name, format] of [["share", formatShareTick], ["profit", formatAmountTick]]) {
    const series = points.map((x) => [x.price, ...x[name]]);
    drawChart(getElement(`${name}-chart`), series, getNumber(data.price, level), format);
  }
  const createCurveRow = (x) => createRow(formatNumber(x.price), formatShare(x.share[0]), formatAmount(x.profit[0]));
  getElement("curve-rows").replaceChildren(...points.map(createCurveRow));
}

let customerCount = 1000;

function update() {
  const segment = getElement("segment").selectedIndex;
  const offered = products.filter((x) => x.isOffered);
  const { shares, profit, isExtrapolated } = engine.simulate(products, segment);
  for (const product of products) updateCard(product, shares[offered.indexOf(product)]);
  const maximum = Math.max(...shares.flat());
  const rows = shares.map((share, i) => {
    if (i === offered.length) return createShareRow(data.outside, "outside", share, maximum);
    const isRival = data.price !== null && !offered[i].isOwned;
    return createShareRow(offered[i].name + (isRival ? " (rival)" : ""), isRival ? "rival" : "", share, maximum);
  });
  getElement("share-rows").replaceChildren(...rows);
  getElement("extrapolation").hidden = !isExtrapolated;
  if (isAdditive) getElement("add").disabled = products.length >= data.maxProductCount;
  if (data.price === null) return;

  const scaleProfit = (values) => values.map((x) => x * customerCount);
  const hasCosts = data.hasCosts || offered.some((x) => x.isOwned && x.cost);
  for (const x of document.querySelectorAll(".measure")) x.textContent = hasCosts ? "Profit" : "Revenue";
  getElement("profit").textContent = formatAmount(scaleProfit(profit)[0]);
  getElement("profit").dataset.perCustomer = profit[0];
  getElement("profit-interval").textContent = formatInterval(scaleProfit(profit), formatAmount);
  updateCurve(offered, segment, scaleProfit);
}

function resetProducts() {
  products = createBaseProducts();
  getElement("products").replaceChildren(...products.map(createCard));
  update();
}

function addProduct() {
  let number = products.length + 1;
  while (products.some((x) => x.name === `Product ${number}`)) number++;
  const source = products.findLast((x) => x.isOwned) ?? products.at(-1);
  const product = { ...source, name: `Product ${number}`, levels: [...source.levels], isOwned: true };
  products.push(product);
  getElement("products").append(createCard(product));
  update();
  product.card.querySelector(".name").focus();
}

getElement("segment").onchange = update;
getElement("reset").onclick = resetProducts;
if (isAdditive) getElement("add").onclick = addProduct;
if (data.price !== null) bindNumberInput(getElement("customers"), () => customerCount, (x) => (customerCount = x));
window.onresize = update;
resetProducts();
