// Signs in, follows the address to a view, and keeps that view current.

const STATUS_PERIOD_MS = 1000;
// The other figures cost the gateway more, and are loaded every so many periods.
const PERIODS_PER_REFRESH = 2;
// By the first part of the address: its title, its view, and the view of one item.
const VIEWS = new Map([
  ["", ["Overview", overviewView]],
  ["backends", ["Backends", backendsView, backendView]],
  ["requests", ["Requests", requestsView, requestView]],
  ["tenants", ["Tenants", tenantsView, tenantView]],
  ["experiments", ["Experiments", experimentsView]],
  ["events", ["Events", eventsView]],
  ["audit", ["Audit log", auditView]],
]);

const main = document.querySelector("main");
let timer = null;
let round = 0;
// Why the figures are old, if they are.
let outage = null;

// An address is #/VIEW/NAME?QUERY.
function currentRoute() {
  const [, whole, section, name, query] = location.hash.match(/^#?\/?(([^/?]*)\/?([^?]*))\??(.*)$/);
  // Unlike decodeURIComponent, this does not throw on a malformed name.
  const decoded = new URLSearchParams(`name=${name.replace(/[+&]/g, encodeURIComponent)}`).get("name");
  return { path: whole, section, name: decoded, query: Object.fromEntries(new URLSearchParams(query)) };
}

function go(to) {
  if (location.hash === `#/${to}`) reloadSources(true);
  else location.hash = `#/${to}`;
}

function drawHeader({ section, name }) {
  const tab = ([to, [title]]) => html("a", { href: `#/${to}`, "aria-current": to === section && "page" }, title);
  patch(document.querySelector("nav"), session.status && [...VIEWS].map(tab));
  const [tone, title] = session.status && !outage ? sloHeadline() : ["bad", outage && "No figures"];
  const age = session.status ? ` These figures are from ${clock(session.status.now)}.` : "";
  const state = outage ? toned("bad", `${outage}.${age}`) : session.status && [session.status.read_only && pill("idle", "read-only"), pill(tone, title)];
  patch(byId("connection"), state);
  document.title = [title, name || VIEWS.get(section)?.[0], "Tailwise"].filter(Boolean).join(" \u00b7 ");
}

function redraw() {
  const route = currentRoute();
  drawHeader(route);
  main.hidden = !session.status;
  main.classList.toggle("stale", Boolean(outage));
  const [, ofAll, ofOne = ofAll] = VIEWS.get(route.section) ?? [null, () => empty("There is no such view.")];
  trackingSources(() => patch(main, session.status && html("div", { "data-key": `/${route.path}` }, (route.name ? ofOne : ofAll)(route))));
  drawCharts();
}

function signOut() {
  byId("login-error").textContent = sessionStorage.getItem(TOKEN_KEY) ? "That is not the admin token." : "";
  sessionStorage.removeItem(TOKEN_KEY);
  [session.status, outage, byId("login").hidden] = [null, null, false];
  byId("token").focus();
  redraw();
}

// The status comes first and alone, so that a wrong token counts as one failure.
async function refresh() {
  clearTimeout(timer);
  const own = ++round;
  const outcome = await api("status").catch((error) => error);
  if (own !== round) return;
  if (outcome.status === 401) return signOut();
  if (!document.hidden) timer = setTimeout(refresh, STATUS_PERIOD_MS);
  if (outcome instanceof Error) {
    outage = outcome.status ? `The gateway says: ${outcome.message}` : "The gateway does not answer";
  } else {
    [session.status, outage, byId("login").hidden] = [outcome, null, true];
    if (own % PERIODS_PER_REFRESH === 0) reloadSources(false);
  }
  redraw();
}

// From the link that `tailwise admin dashboard` prints. It must not stay in the address bar.
function takeTokenFromLink() {
  const token = location.hash.startsWith("#token=") && new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return false;
  sessionStorage.setItem(TOKEN_KEY, token);
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

function navigate() {
  if (takeTokenFromLink()) return refresh();
  const before = main.firstChild;
  redraw();
  // What was typed gives way to what the address says, as after Back.
  for (const form of main.querySelectorAll("form")) form.reset();
  for (const select of main.querySelectorAll("select")) select.value = select.querySelector("[selected]")?.value ?? "";
  if (main.firstChild === before) return;
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
}

function focusSearch(event) {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || dialog.open || !session.status || event.target.matches("input, select")) return;
  event.preventDefault();
  if (!byId("search")) {
    history.pushState(null, "", "#/requests");
    navigate();
  }
  byId("search").elements.q.focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN_KEY, byId("token").value.trim());
  byId("token").value = "";
  refresh();
});
addEventListener("resize", drawCharts);
addEventListener("keydown", focusSearch);
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || !byId("login").hidden || refresh());
takeTokenFromLink();
refresh();
