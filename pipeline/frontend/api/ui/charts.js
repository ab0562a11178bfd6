// The charts. Each covers the whole server.

const CHART_SECONDS = 120;
const LONGEST_JOIN_SECONDS = 4; // a line is broken where the page was not watching

/** The least of 1, 2, 4, 6, 10, 20 and so on that holds the value. Their halves are round too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6].find((step) => step * unit >= value) ?? 10);
}

class Chart {
  #element = fromTemplate("chart-template");
  #points = [];
  #options;

  /** `series` maps one or two labels to functions of the recent metrics. */
  constructor(options) {
    this.#options = options;
    this.#element.querySelector("h2").textContent = options.title;
    this.#element.querySelector(".x-axis span").textContent = `${CHART_SECONDS / 60} min ago`;
    byId("charts").append(this.#element);
  }

  add(recent) {
    const { title, series, format, leastTop } = this.#options;
    const [time, values] = [secondsNow(), Object.values(series).map((read) => read(recent))];
    this.#points = this.#points.filter((point) => time - point.time <= CHART_SECONDS);
    this.#points.push({ time, values });
    const top = roundUp(Math.max(leastTop, ...this.#points.flatMap((point) => point.values)));
    const [upper, middle] = this.#element.querySelectorAll(".y-axis span");
    setText(upper, format(top));
    setText(middle, format(top / 2));

    const legend = Object.keys(series).map((label, index) => {
      const className = ["first", "second"][index];
      this.#element.querySelector(`path.${className}`).setAttribute("d", this.#line(index, top));
      const textContent = `${label} ${values[index] === null ? "–" : format(values[index])}`;
      return Object.assign(document.createElement("span"), { className, textContent });
    });
    this.#element.querySelector(".legend").replaceChildren(...legend);
    const summary = legend.map((each) => each.textContent).join(", ");
    this.#element.querySelector("svg").setAttribute("aria-label", `${title}: ${summary}`);
  }

  #line(index, top) {
    const end = this.#points.at(-1).time;
    let [path, previous] = ["", -Infinity];
    for (const { time, values } of this.#points) {
      if (values[index] === null) continue;
      const x = 100 * (1 - (end - time) / CHART_SECONDS);
      const place = `${x.toFixed(2)} ${(100 * (1 - values[index] / top)).toFixed(2)}`;
      // "h0" gives a point that stands alone its dot.
      path += time - previous > LONGEST_JOIN_SECONDS ? `M${place}h0` : `L${place}`;
      previous = time;
    }
    return path;
  }
}

function latencyChart(title, histogram) {
  const series = {
    mean: (recent) => recent.mean(histogram),
    p95: (recent) => recent.quantile(histogram, 0.95),
  };
  return new Chart({ title, series, format: formatSeconds, leastTop: 0.01 });
}

function fullestCache(recent) {
  const shares = recent.values("kv_cache_usage_ratio");
  return shares.length ? Math.max(...shares) : null;
}

const charts = [
  new Chart({
    title: "Throughput, tokens/s",
    series: { output: (recent) => recent.rate("output_tokens_total") },
    format: formatNumber,
    leastTop: 10,
  }),
  new Chart({
    title: "KV cache use",
    series: { "fullest engine": fullestCache },
    format: formatShare,
    leastTop: 0.01,
  }),
  latencyChart("Time to first token", "first_token_seconds"),
  latencyChart("Time between tokens", "token_gap_seconds"),
];
