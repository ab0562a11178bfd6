// Calls to the server, and ways to write numbers.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
const secondsNow = () => performance.now() / 1000;

/** Text that has not changed is left alone, so a selection in it lasts. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// The folder above the page, so that /ui, /ui/ and /prefix/ui all find their own server.
const ROOT = location.origin + location.pathname.replace(/[^/]+\/*$/, "");
const KEY_ITEM = `key for ${ROOT}`;

/** A browser may forbid storage. The key then lasts until the page is reloaded. */
function withStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}

let apiKey = withStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";

function setKey(key) {
  apiKey = key;
  withStorage((storage) => (key ? storage.setItem(KEY_ITEM, key) : storage.removeItem(KEY_ITEM)));
}

/** An error that the server sent, as opposed to a failure to reach it. */
class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A POST if there is a body. */
async function call(path, signal, body) {
  const headers = apiKey ? { authorization: `Bearer ${apiKey}` } : {};
  const options = { headers, signal, cache: "no-store" };
  if (body) {
    headers["content-type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  }
  const response = await fetch(ROOT + path, options);
  if (response.ok) return response;
  const details = await response.json().catch(() => null); // a proxy's errors are not JSON
  const message = details?.error?.message ?? `The server answered ${response.status}.`;
  throw new ServerError(message, response.status);
}

const formatNumber = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatShare = (share) =>
  `${Number((100 * share).toFixed(share < 0.01 ? 2 : share < 0.1 ? 1 : 0))}%`;
const formatSeconds = (seconds) =>
  seconds < 1 ? `${Number((1000 * seconds).toPrecision(3))} ms` : `${formatNumber(seconds)} s`;
const formatBytes = (bytes) =>
  bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${formatNumber(bytes / 2 ** 30)} GiB`;
const joinFacts = (...facts) => facts.filter(Boolean).join(" · ");
