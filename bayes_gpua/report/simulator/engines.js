// The two sources of results. Each has simulate(products, segment), which returns every offered
// product's share, the outside option's and the profit per customer, or null if it has none.
// A product's `levels` are level indices or, for a continuous attribute, numbers.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

function decodeArray(text, Type) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return new Type(bytes.buffer);
}

function getNumber(index, level) {
  const attribute = data.attributes[index];
  return attribute.isContinuous ? level : attribute.numbers[level];
}

// Returns the [index, weight] pairs that interpolate linearly between sorted knots.
function interpolate(knots, value) {
  if (knots.length === 1) return [[0, 1]];
  let upper = 1;
  while (upper < knots.length - 1 && knots[upper] < value) upper++;
  const fraction = (value - knots[upper - 1]) / (knots[upper] - knots[upper - 1]);
  return [[upper - 1, 1 - fraction], [upper, fraction]];
}

function computeCost(product) {
  if (!data.hasCosts) return product.cost;
  let total = 0;
  for (const [index, { costs, numbers, isContinuous }] of data.attributes.entries()) {
    const level = product.levels[index];
    const pairs = isContinuous ? interpolate(numbers, level) : [[level, 1]];
    for (const [i, weight] of pairs) total += weight * costs[i];
  }
  return total;
}

function computeMargin(product) {
  if (data.price === null || !product.isOwned) return 0;
  return getNumber(data.price, product.levels[data.price]) - computeCost(product);
}

class PartWorthEngine {
  static MAX_CACHED_VALUES = 8e6;

  constructor({ blocks, individualCount, drawCount, isPlugIn, ...arrays }) {
    Object.assign(this, { blocks, individualCount, drawCount, isPlugIn });
    this.rowCount = drawCount * individualCount;
    this.weights = arrays.weights.map((text) => decodeArray(text, Float32Array));
    const [mean, scale] = [arrays.mean, arrays.scale].map((x) => decodeArray(x, Float32Array));
    const deviations = decodeArray(arrays.deviations, Int8Array);
    // One array of utilities for each column, by draw and then by individual.
    this.columns = Array.from({ length: mean.length / individualCount }, (_, column) => {
      const values = new Float32Array(this.rowCount);
      for (let row = 0; row < values.length; row++) {
        const i = column * individualCount + (row % individualCount);
        values[row] = mean[i] + scale[i] * deviations[column * values.length + row];
      }
      return values;
    });
    this.outside = data.outside === null ? [] : [this.exponentiate([[this.columns.length - 1, 1]])];
    this.cache = new Map();
  }

  hasScenario() {
    return true;
  }

  // Returns the [column, weight] pairs whose sum is the product's utility.
  listTerms(levels) {
    const terms = [];
    let start = 0;
    for (const block of this.blocks) {
      let pairs = [[0, 1]];
      let size = 1;
      for (const index of block) {
        const { knots, labels } = data.attributes[index];
        const count = (knots ?? labels).length;
        const own = knots ? interpolate(knots, getNumber(index, levels[index])) : [[levels[index], 1]];
        pairs = pairs.flatMap(([i, a]) => own.map(([j, b]) => [i * count + j, a * b]));
        size *= count;
      }
      // A block's first combination is the reference, and has no column.
      for (const [i, weight] of pairs) if (i && weight) terms.push([start + i - 1, weight]);
      start += size - 1;
    }
    return terms;
  }

  exponentiate(terms) {
    const values = new Float64Array(this.rowCount);
    for (const [index, weight] of terms) {
      const column = this.columns[index];
      for (let row = 0; row < values.length; row++) values[row] += weight * column[row];
    }
    for (let row = 0; row < values.length; row++) {
      values[row] = Math.exp(Math.max(-700, Math.min(values[row], 700)));
    }
    return values;
  }

  // A least-recently-used cache, since an update changes one product.
  getExponentials(levels) {
    const key = levels.join();
    const values = this.cache.get(key) ?? this.exponentiate(this.listTerms(levels));
    this.cache.delete(key);
    this.cache.set(key, values);
    if (this.cache.size * this.rowCount > PartWorthEngine.MAX_CACHED_VALUES) {
      this.cache.delete(this.cache.keys().next().value);
    }
    return values;
  }

  simulate(products, segment) {
    const { drawCount, individualCount } = this;
    const offered = products.filter((x) => x.isOffered);
    const options = [...offered.map((x) => this.getExponentials(x.levels)), ...this.outside];
    const weights = this.weights[segment];
    const factors = new Float64Array(individualCount);
    const shares = options.map(() => new Float64Array(drawCount));
    for (let draw = 0; draw < drawCount; draw++) {
      const start = draw * individualCount;
      const weightStart = start % weights.length;
      factors.fill(0);
      for (const values of options) {
        for (let i = 0; i < individualCount; i++) factors[i] += values[start + i];
      }
      for (let i = 0; i < individualCount; i++) factors[i] = weights[weightStart + i] / factors[i];
      for (let option = 0; option < options.length; option++) {
        const values = options[option];
        let total = 0;
        for (let i = 0; i < individualCount; i++) total += factors[i] * values[start + i];
        shares[option][draw] = total;
      }
    }
    const margins = offered.map(computeMargin);
    const profit = shares[0].map((_, draw) => margins.reduce((sum, x, i) => sum + x * shares[i][draw], 0));
    const isExtrapolated = offered.some(({ levels }) =>
      data.attributes.some(({ range }, i) => {
        const value = range && getNumber(i, levels[i]);
        return range && (value < range[0] || value > range[1]);
      }),
    );
    return { shares: shares.map((x) => this.summarize(x)), profit: this.summarize(profit), isExtrapolated };
  }

  // Returns [estimate, lower, upper]. A plug-in estimate is stored as the first draw.
  summarize(values) {
    const draws = values.slice(this.isPlugIn ? 1 : 0).sort();
    const estimate = this.isPlugIn ? values[0] : draws.reduce((a, b) => a + b) / draws.length;
    const computeQuantile = (probability) => {
      const position = probability * (draws.length - 1);
      const [low, high] = [draws[Math.floor(position)], draws[Math.ceil(position)]];
      return low + (position % 1) * (high - low);
    };
    return [estimate, computeQuantile((1 - data.level) / 2), computeQuantile((1 + data.level) / 2)];
  }
}

class ScenarioEngine {
  constructor({ keys, results, extrapolated }) {
    this.indices = new Map(keys.map((key, index) => [key, index]));
    this.results = results.map((text) => decodeArray(text, Float32Array));
    this.extrapolated = new Set(extrapolated);
  }

  findIndex(products) {
    return this.indices.get(products.flatMap((x) => x.levels.map((y) => (x.isOffered ? y : -1))).join());
  }

  hasScenario(products) {
    return this.findIndex(products) !== undefined;
  }

  simulate(products, segment) {
    const index = this.findIndex(products);
    if (index === undefined) return null;
    const values = this.results[segment];
    const width = values.length / this.indices.size;
    const rows = Array.from({ length: width / 3 }, (_, i) => {
      const start = index * width + 3 * i;
      return [...values.subarray(start, start + 3)];
    });
    const profit = rows.pop();
    const shares = rows.filter((_, i) => products[i]?.isOffered ?? true);
    return { shares, profit, isExtrapolated: this.extrapolated.has(index) };
  }
}

const engine = data.partWorths ? new PartWorthEngine(data.partWorths) : new ScenarioEngine(data.scenarios);
