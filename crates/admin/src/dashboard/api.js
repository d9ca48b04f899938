// Calls the admin API, and keeps what the view on the screen has asked for.

const REQUEST_TIMEOUT_MS = 30000;
const TOKEN_KEY = "tailwise-admin-token";

// `status` is the last reply of /api/status, and null until the reader may see it.
const session = { status: null };
// By path: { value, error, loading, isFinal, isUsed }.
const sources = new Map();

// Paths are relative, so that it works behind a proxy that adds a prefix.
async function api(to, method = "GET", body) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  // A header must be bytes, whatever was typed.
  const headers = token ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(token)) } : {};
  const sent = body ? { body: JSON.stringify(body), headers: { ...headers, "content-type": "application/json" } } : { headers };
  const reply = await fetch(`api/${to}`, { method, ...sent, cache: "no-store", signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (reply.ok) return reply.status === 204 ? null : reply.json();
  const said = await reply.json().catch(() => null);
  throw Object.assign(new Error(said?.error?.message ?? `status ${reply.status}`), { status: reply.status });
}

// What `render` makes of a path's reply. Each path loads by itself, so that a slow or broken journal
// does not hold up the rest. It is loaded again with each refresh, until `isFinal` says so.
function using(to, render, isFinal = () => false) {
  const { value, error } = use(to, isFinal);
  if (error) return html("p", { class: "empty bad" }, `The gateway says: ${error.message}`);
  return value ? render(value) : html("p", { class: "empty loading" }, "Loading\u2026");
}

function use(to, isFinal = () => false) {
  if (!sources.has(to)) load(to, sources.set(to, {}).get(to));
  return Object.assign(sources.get(to), { isFinal, isUsed: true });
}

async function load(to, source) {
  const own = Symbol(to);
  source.loading = own;
  // If the gateway does not answer at all, the last figures stay, and the header says so.
  const outcome = await api(to).then((value) => ({ value, error: null }), (error) => (error.status ? { error } : {}));
  if (source.loading !== own) return;
  Object.assign(source, outcome, { loading: null });
  redraw();
}

// After a change, even what is final or under way is out of date.
function reloadSources(isAfterChange) {
  for (const [to, source] of sources) {
    const isDue = !source.loading && !(source.value && source.isFinal(source.value));
    if (isAfterChange || isDue) load(to, source);
  }
}

// Forgets the paths that `draw` did not use.
function trackingSources(draw) {
  for (const source of sources.values()) source.isUsed = false;
  draw();
  for (const [to, source] of sources) if (!source.isUsed) sources.delete(to);
}
