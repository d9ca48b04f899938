// The search for requests, and one request with where its time went.

const OUTCOMES = { "": "Any", running: "Not ended", ok: "Served", error: "Error", rejected: "Turned away", cancelled: "Client left", client_error: "Client's error" };
const VERDICTS = { "": "Any", missed: "Missed, or late", met: "Met" };
const SEARCH_FIELDS = ["q", "tenant", "backend", "model", "outcome", "verdict"];
const RUNNING_STATES = { at_tenant_cap: "at tenant's cap", held: "held", queued: "queued", running: "running" };
const CAUSES = {
  tenant_cap: "tenant's cap", queue: "queue", retry: "retry", model_load: "model load", cold_cache: "cold cache",
  slow_backend: "slow backend", long_reply: "long reply", upload: "slow upload", overloaded: "fleet full",
};
// Each has a label and a tone.
const PHASES = {
  read: ["Reading its body", "idle"], tenant_cap: ["At its tenant's cap", "warn"], queue: ["In the queue", "warn"],
  retry: ["Failed attempts", "bad"], model_load: ["Loading the model", "warn"], prefill: ["Until the first token", "accent"],
  decode: ["Writing the reply", "good"], reply: ["On the backend", "accent"],
};

const hasEnded = (request) => request.state === "ended";
const requestKey = (request) => `${request.arrived_at_ms} ${request.id}`;

function outcomePill({ state, outcome, verdict, why_slow: why }) {
  if (state !== "ended") return pill(why ? "bad" : "accent", `${RUNNING_STATES[state]}${why ? ", late" : ""}`);
  if (outcome === "ok") return verdict === "missed" ? pill("bad", "missed") : pill("good", verdict === "met" ? "met" : "ok");
  return pill(verdict === "missed" ? "bad" : "idle", spaced(outcome));
}

function phaseBar({ waterfall, elapsed_ms: whole }) {
  const part = ({ phase, ms }) => html("i", { class: PHASES[phase][1], style: `width: ${(100 * ms) / whole}%`, title: `${PHASES[phase][0]}: ${time(ms)}` });
  return html("span", { class: "meter" }, waterfall.map(part));
}

function requestsTable(requests) {
  const opener = (it) => link(withQuery(path`requests/${it.id}`, { at: it.arrived_at_ms }), code(it.id));
  return table("stacks", [
    ["Request", (it) => [opener(it), small(clock(it.arrived_at), it.model, it.spilled_from && `spilled from ${it.spilled_from}`, it.batch && "batch")], "text"],
    ["Tenant", (it) => tenantLink(it.tenant), "text"],
    ["Backend", (it) => [backendLink(it.backend), small(it.arm && `arm ${it.arm}`)], "text"],
    ["Tokens in / out", (it) => [`${count(it.prompt_tokens)} / ${count(it.output_tokens)}`, small(known(it.cached_tokens) && `${count(it.cached_tokens)} cached`)]],
    ["TTFT", (it) => time(it.ttft_ms)],
    ["In all", (it) => [time(it.elapsed_ms), phaseBar(it)]],
    ["Outcome", (it) => [outcomePill(it), small(it.error_code ?? CAUSES[it.cause])]],
  ], requests, requestKey);
}

function searchForm(filter) {
  const onsubmit = (event) => {
    event.preventDefault();
    go(withQuery("requests", Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, value.trim()]))));
  };
  const text = (name) => html("input", { name, value: filter[name] ?? "", type: "search", autocomplete: "off", spellcheck: "false" });
  return html("form", { id: "search", class: "card", role: "search", onsubmit },
    field("Request id, or the client's session id", text("q")), field("Tenant", text("tenant")), field("Backend", text("backend")), field("Model", text("model")),
    field("Outcome", choice("outcome", OUTCOMES, filter.outcome ?? "")), field("SLO", choice("verdict", VERDICTS, filter.verdict ?? "")),
    html("button", { class: "primary" }, "Search"));
}

// The ended requests are read once, since a search may scan the whole journal.
function requestsView({ query }) {
  const filter = Object.fromEntries(SEARCH_FIELDS.map((name) => [name, query[name]]));
  const running = ({ running: oldest, running_in_all: all }) =>
    oldest.length ? [requestsTable(oldest), all > oldest.length && small(`The oldest ${oldest.length} of ${count(all)}.`)] : empty("None that runs or waits matches.");
  const ended = ({ requests, next, incomplete }) => [
    findingList([incomplete && { tone: "warn", text: "Some requests could not be searched.", evidence: incomplete }]),
    requests.length ? requestsTable(requests) : empty(known(next) ? "None among the latest matches." : "None in this gateway's journal matches."),
    known(next) && toolbar(requestsLink({ ...filter, before: next }, "Search older requests")),
  ];
  const wantsRunning = !query.before && (!filter.outcome || filter.outcome === "running");
  const lists = [
    filter.outcome !== "running" && card("ended", "Ended", "the last to end first; search again for newer ones", using(withQuery("requests", { ...filter, before: query.before }), ended, () => true)),
    wantsRunning && card("running", "Not ended", "live; the oldest first", using(withQuery("requests", { ...filter, outcome: "running" }), running)),
  ];
  // The live list moves what is below it, so it comes first only in a search for what is late.
  return [heading("Requests"), searchForm(filter), filter.verdict === "missed" ? lists.toReversed() : lists];
}

function waterfallChart({ waterfall, elapsed_ms: whole, ttft_target_ms: target, streamed }) {
  const share = (ms) => `${(100 * ms) / whole}%`;
  const showsTarget = streamed && known(target) && target < whole;
  const row = ({ phase, ms }, nth) => {
    const start = waterfall.slice(0, nth).reduce((sum, it) => sum + it.ms, 0);
    const bar = html("i", { class: PHASES[phase][1], style: `margin-left: ${share(start)}; width: ${share(ms)}` });
    const track = html("span", { class: "track" }, bar, showsTarget && html("u", { style: `left: ${share(target)}` }));
    return html("li", {}, html("span", {}, PHASES[phase][0]), track, html("b", {}, time(ms)));
  };
  return [html("ol", { class: "waterfall" }, waterfall.map(row)), showsTarget && small(`The dashed line is the target for the first token, ${time(target)}.`)];
}

function verdictSentence({ state, outcome, verdict, why_slow: why, status, error_code: error, batch }) {
  if (why) return why;
  if (batch) return "It is batch work, which waits for spare room and has no targets.";
  if (state !== "ended") return "It has not ended, and has missed no target so far.";
  if (verdict === "met") return "It met its targets.";
  if (outcome === "ok") return "It was served, and no target applies to it.";
  if (outcome === "cancelled") return "Its client left before it was known to be late.";
  return `It got ${[status, error].filter(Boolean).join(" ") || "an error"}, which does not count against the SLO.`;
}

function requestFacts(request) {
  const against = (ms, target) => known(ms) && [toned(known(target) && ms > target && "bad", time(ms)), " ", small(known(target) && `(target ${time(target)})`)];
  const { ahead } = request;
  return facts(
    ["Arrived", when(request.arrived_at)],
    ["Tenant", tenantLink(request.tenant)],
    ["Key", request.key],
    ["End user", request.user],
    ["Model", request.model],
    ["Spilled from", request.spilled_from],
    ["Priority", request.batch ? "batch" : null],
    ["Arm", request.arm],
    ["Backend", backendLink(request.backend)],
    ["API", `${spaced(request.endpoint)}${request.streamed ? ", streamed" : ""}`],
    ["Status", [request.status, request.error_code].filter(Boolean).join(" ")],
    ["Attempts", `${request.attempts}${request.resumes ? `; resumed ${plural(request.resumes, "time")}` : ""}`],
    ["Queued behind", ahead && [plural(ahead.requests, "request"), ahead.tenant && [`; ${count(ahead.of_tenant)} of `, tenantLink(ahead.tenant)]]],
    ["Prompt tokens", known(request.prompt_tokens) && [count(request.prompt_tokens), " ", small(known(request.cached_tokens) && `(${count(request.cached_tokens)} cached)`)]],
    ["Output tokens", count(request.output_tokens)],
    ["First token", against(request.ttft_ms, request.ttft_target_ms)],
    ["Each later token", against(request.tpot_ms, request.tpot_target_ms)],
    ["In all", against(request.elapsed_ms, request.e2e_target_ms)]);
}

function routeDetail(request) {
  const cost = (name) => (it) => it[name]?.toLocaleString("en", { minimumFractionDigits: 3, signDisplay: "negative" }) ?? NONE;
  if (!request.why) return empty(request.backend ? "That is kept only for the last 2,048 requests since the gateway started." : "No backend has been chosen for it.");
  return [html("p", {}, request.why), request.candidates.length > 0 && table("stacks", [
    ["Candidate", (it) => (it.backend === request.backend ? html("b", {}, it.backend) : it.backend), "text nowrap"],
    ["Predicted TTFT", (it) => time(it.predicted_ttft_ms)],
    ["Cached tokens", (it) => count(it.overlap_tokens)],
    ["Own risk", cost("risk")],
    ["Harm to others", cost("harm")],
    ["Price", cost("price")],
    ["Cost, in misses", cost("cost")],
  ], request.candidates, (it) => it.backend)];
}

function requestView({ name, query }) {
  return using(withQuery(path`requests/${name}`, { arrived_at_ms: query.at }), (request) => [
    heading(code(request.id), outcomePill(request)),
    card("why", request.why_slow ? "Why was it slow?" : "Where did its time go?", null, html("p", { class: "lead" }, verdictSentence(request)), waterfallChart(request)),
    card("facts", "What was it?", null, requestFacts(request)),
    card("route", "Why that backend?", null, routeDetail(request)),
  ], hasEnded);
}
