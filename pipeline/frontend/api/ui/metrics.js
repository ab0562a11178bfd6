// Reads /metrics, and turns its counters into rates.

const RATE_SECONDS = 3; // counters lag by up to half a second, so a shorter span would jitter

/** Maps each name, less its prefix, to its series by the text of their labels. */
function parseMetrics(text) {
  const metrics = new Map();
  for (const line of text.split("\n")) {
    const [, name, labels = "", value] = line.match(/^pipeline_(\w+)(?:\{(.*)\})? (\S+)$/s) ?? [];
    if (!name) continue;
    if (!metrics.has(name)) metrics.set(name, new Map());
    metrics.get(name).set(labels, Number(value));
  }
  return metrics;
}

function parseLabels(text) {
  const unescape = (value) => value.replace(/\\(.)/g, (_, next) => (next === "n" ? "\n" : next));
  const pairs = [...text.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)];
  return Object.fromEntries(pairs.map(([, name, value]) => [name, unescape(value)]));
}

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** The last few scrapes. Whatever cannot be known yet is null. */
class RecentMetrics {
  #scrapes = [];

  add(text) {
    const metrics = parseMetrics(text);
    const scrape = { metrics, uptime: metrics.get("uptime_seconds").get(""), time: secondsNow() };
    // Where the server's clock has not kept pace with ours, it is another server's counters.
    this.#scrapes = this.#scrapes.filter((old) => {
      const [age, serverAge] = [scrape.time - old.time, scrape.uptime - old.uptime];
      return serverAge > 0 && Math.abs(age - serverAge) < 2 && age < 3 * RATE_SECONDS;
    });
    this.#scrapes.push(scrape);
    while (scrape.uptime - this.#scrapes[1]?.uptime >= RATE_SECONDS) this.#scrapes.shift();
  }

  values(name) {
    return [...(this.#scrapes.at(-1).metrics.get(name)?.values() ?? [])];
  }

  /** Each series' labels, and its growth in a second. */
  rates(name) {
    if (!this.#scrapes.length) return [];
    const [oldest, newest] = [this.#scrapes[0], this.#scrapes.at(-1)];
    const seconds = newest.uptime - oldest.uptime;
    if (seconds < 0.5) return [];
    return [...(newest.metrics.get(name) ?? [])].flatMap(([labels, value]) => {
      const growth = value - oldest.metrics.get(name)?.get(labels); // NaN for a new series
      return growth >= 0 ? [{ labels: parseLabels(labels), rate: growth / seconds }] : [];
    });
  }

  rate(name) {
    const rates = this.rates(name);
    return rates.length ? sum(rates.map((each) => each.rate)) : null;
  }

  mean(histogram) {
    const count = this.rate(`${histogram}_count`);
    return count ? this.rate(`${histogram}_sum`) / count : null;
  }

  /** Interpolated within a bucket, as Prometheus does it. */
  quantile(histogram, share) {
    const buckets = new Map();
    for (const { labels, rate } of this.rates(`${histogram}_bucket`)) {
      buckets.set(labels.le, (buckets.get(labels.le) ?? 0) + rate);
    }
    const wanted = share * buckets.get("+Inf");
    if (!wanted) return null;
    let [floor, below] = [0, 0];
    for (const [bound, count] of buckets) {
      if (bound === "+Inf") break;
      if (count >= wanted) return floor + ((bound - floor) * (wanted - below)) / (count - below);
      [floor, below] = [Number(bound), count];
    }
    return floor;
  }
}
