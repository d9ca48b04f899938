// Signs in, polls the admin API, and puts each view in its section.

const REFRESH_MS = 2000;
const PATIENCE_MS = 30000;
const TOKEN_KEY = "tailwise-admin-token";
const VIEWS = {
  status: statusView,
  tiles: tilesView,
  timeline: timelineView,
  backends: backendsView,
  tenants: tenantsView,
  curves: curvesView,
  experiments: experimentsView,
  requests: requestsView,
};

const view = { open: null, held: null, showsAll: false };
let latest = null;
let timer = null;
let round = 0;
let isPressed = false;
// The path of a change that waits for the token, where reading needs none.
let waiting = null;

// Paths are relative, so that it works behind a proxy that adds a prefix.
async function api(path, method = "GET") {
  const token = sessionStorage.getItem(TOKEN_KEY);
  // A header must be bytes, whatever was typed.
  const headers = token ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(token)) } : {};
  const reply = await fetch(`api/${path}`, { method, headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  if (reply.ok) return reply.status === 204 ? null : reply.json();
  const said = await reply.json().catch(() => null);
  throw Object.assign(new Error(said?.error?.message ?? `status ${reply.status}`), { status: reply.status });
}

async function load() {
  // Alone and first, so that a wrong token counts as one failure.
  const config = await api("config");
  const period = byId("window");
  const paths = [`overview?window=${period.value}`, "backends", `tenants?busiest=${MOST_TENANTS}`, "experiments", "requests"];
  const [overview, ...lists] = await Promise.all(paths.map((path) => api(path)));
  return Object.assign({ config, overview, period: period.selectedOptions[0].text }, ...lists);
}

function resume(experiment, arm) {
  if (!confirm(`Send users to ${arm} again? That starts a new epoch.`)) return;
  change(`experiments/${encodeURIComponent(experiment)}/arms/${encodeURIComponent(arm)}/resume`);
}

async function change(path) {
  const error = await api(path, "POST").then(() => null, (thrown) => thrown);
  waiting = error?.status === 401 ? path : null;
  if (waiting) askForToken();
  else if (error) alert(error.message);
  refresh();
}

function askForToken() {
  byId("login-error").textContent = sessionStorage.getItem(TOKEN_KEY) ? "That is not the admin token." : "";
  sessionStorage.removeItem(TOKEN_KEY);
  byId("login").hidden = false;
  byId("token").focus();
}

// From the link that `tailwise admin dashboard` prints. It must not stay in the address bar.
function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.setItem(TOKEN_KEY, token);
  history.replaceState(null, "", location.pathname + location.search);
}

// Keeps the reader's focus, selection and sideways scrolling.
function replace(section, content) {
  const selection = getSelection();
  if (!selection.isCollapsed && section.contains(selection.anchorNode)) return;
  const focused = section.contains(document.activeElement) && document.activeElement.dataset.key;
  const scrolled = [...section.querySelectorAll(".scroll")].map((it) => it.scrollLeft);
  section.replaceChildren(fill(document.createDocumentFragment(), {}, [content]));
  section.querySelectorAll("figure").forEach((it) => it.drawChart());
  section.querySelectorAll(".scroll").forEach((it, nth) => (it.scrollLeft = scrolled[nth] ?? 0));
  [...section.querySelectorAll("button")].find((it) => it.dataset.key === focused)?.focus({ preventScroll: true });
}

function redraw() {
  // A button that is replaced while it is pressed loses its click.
  if (!latest || isPressed) return;
  for (const [id, render] of Object.entries(VIEWS)) replace(byId(id), render(latest, { view, onChange: redraw, onResume: resume }));
}

function show({ tone = "", text = "", needsToken = false }) {
  Object.assign(byId("connection"), { className: tone, textContent: text });
  const main = document.querySelector("main");
  main.hidden = byId("period").hidden = needsToken || !latest;
  main.classList.toggle("stale", tone === "bad");
  byId("login").hidden = !needsToken && !waiting;
}

async function refresh() {
  clearTimeout(timer);
  const own = ++round;
  const outcome = await load().catch((error) => error);
  if (own !== round) return;
  if (outcome.status === 401) {
    latest = null;
    show({ needsToken: true });
    return askForToken();
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  if (outcome instanceof Error) {
    const cause = outcome.status ? `The gateway says: ${outcome.message}` : "The gateway does not answer";
    document.title = "No figures \u00b7 Tailwise";
    return show({ tone: "bad", text: `${cause}.${latest ? ` These figures are from ${clock(latest.overview.until)}.` : ""}` });
  }
  latest = outcome;
  show({ tone: "good", text: "Live" });
  redraw();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN_KEY, byId("token").value.trim());
  byId("token").value = "";
  if (waiting) change(waiting);
  else refresh();
});
byId("window").addEventListener("change", refresh);
addEventListener("resize", redraw);
addEventListener("pointerdown", (event) => (isPressed = event.button === 0 && event.target.matches("main button")));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => (isPressed = false));
document.addEventListener("visibilitychange", () => document.hidden || (!byId("login").hidden && !waiting) || refresh());
addEventListener("hashchange", () => {
  takeTokenFromLink();
  refresh();
});
takeTokenFromLink();
refresh();
