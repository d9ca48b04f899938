// The tenants, and one tenant with its limits and the reason for its 429s.

const MOST_TENANTS = 50;
// The share of a budget at which its alert fires.
const NEARLY_SPENT = 0.8;

const noLimit = () => toned("quiet", "no limit");
const spend = ({ tokens, cost }) => [`${brief(tokens)} tokens`, small(known(cost) && `cost ${money(cost)}`)];
const budgetParts = ({ budget }) => [["tokens", brief, budget?.tokens], ["in cost", money, budget?.cost]].filter(([, , left]) => left);
const isBudgetSpent = (tenant) => budgetParts(tenant).some(([, , left]) => left.remaining <= 0);
const isAtCap = ({ in_flight: running, max_concurrency: cap }) => known(cap) && running >= cap;

function refusalCounts(tenant) {
  const counts = [[tenant.concurrency_limited, "at its cap"], [tenant.rate_limited, "by rate"], [tenant.budget_limited, "by budget"]];
  return counts.filter(([refused]) => refused).map(([refused, why]) => `${count(refused)} ${why}`);
}

function budgetUse(tenant) {
  if (!tenant.budget) return noLimit();
  const part = ([unit, format, { used, limit }]) => html("div", {}, `${format(used)} of ${format(limit)} ${unit}`, meter(used, limit, NEARLY_SPENT));
  return [budgetParts(tenant).map(part), small(`a ${tenant.budget.period}`)];
}

function tenantPill(tenant) {
  if (isBudgetSpent(tenant)) return pill("bad", "budget spent");
  return isAtCap(tenant) && pill("warn", "at its cap");
}

function tenantsTable(tenants) {
  const limited = (it) => (refusalCounts(it).length ? [toned("warn", count(it.concurrency_limited + it.rate_limited + it.budget_limited)), small(...refusalCounts(it))] : "0");
  return table("stacks", [
    ["Tenant", (it) => [html("b", {}, tenantLink(it.name)), " ", tenantPill(it), small(it.priority, `weight ${it.weight}`)], "text"],
    ["Running", (it) => useOf(it.in_flight, it.max_concurrency)],
    ["In its queue", (it) => toned(it.queued && "warn", count(it.queued))],
    ["429s", limited],
    ["In SLO", (it) => attainment(it.slo_attainment)],
    ["Today", (it) => spend(it.usage.today)],
    ["This month", (it) => spend(it.usage.this_month)],
    ["Budget", budgetUse],
  ], tenants.toSorted((a, b) => a.name.localeCompare(b.name)));
}

function tenantsView() {
  const onsubmit = (event) => {
    event.preventDefault();
    go(path`tenants/${event.target.elements.tenant.value.trim()}`);
  };
  const finder = html("form", { class: "toolbar", onsubmit },
    small(`These are the ${MOST_TENANTS} with the most requests.`), html("input", { name: "tenant", required: true, "aria-label": "Another tenant's name", placeholder: "Another's name" }), html("button", {}, "Open"));
  const isOpen = use("config").value?.auth === "none";
  const list = ({ tenants }) => (tenants.length === 0 ? empty("There are no tenants, so all callers share the fleet as one.") : [
    tenantsTable(tenants),
    tenants.length === MOST_TENANTS && finder,
    findingList([isOpen && { tone: "warn", text: "A request needs no key.", evidence: ["One without a key has no tenant's limits. ", code('auth = "keys"'), " in the config refuses those."] }]),
  ]);
  return [
    heading("Tenants", small("429s and SLO since the gateway started; days and months in UTC"), toolbar(newTenantAction())),
    card("tenants", null, null, using(`tenants?busiest=${MOST_TENANTS}`, list)),
  ];
}

function refusalAnswer(tenant) {
  const { name, last_refusal: last, budget, max_concurrency: cap, queued } = tenant;
  const reasons = [
    isBudgetSpent(tenant) && { tone: "bad", text: `Its budget for this ${budget.period} is spent.`, evidence: `Every request gets a 429 until ${clock(budget.resets_at)}, or until the budget is raised.` },
    isAtCap(tenant) && { tone: "warn", text: `It is at its cap of ${cap} at once.`, evidence: `${plural(queued, "more request")} in its queue${known(tenant.max_queue) ? `, which holds ${count(tenant.max_queue)}` : ""}.` },
    last && { tone: "warn", key: "last", text: `It last hit a limit at ${when(last.at)}:`, evidence: `${last.message}.` },
  ];
  const counts = refusalCounts(tenant).join(", ");
  const since = counts ? [`Since the gateway started: ${counts}. `, requestsLink({ tenant: name, outcome: "rejected" }, "See them")] : "It has had none since the gateway started.";
  return [findingList(reasons), html("p", { class: "quiet" }, since)];
}

function limitTiles(tenant) {
  const allowance = (title, left) =>
    tile(title, left ? `${brief(left.remaining)} left` : NONE, left ? [`of ${brief(left.limit)}`, meter(left.limit - left.remaining, left.limit)] : "no limit");
  const used = (title, now, most) => tile(title, count(now), known(most) ? [`of ${count(most)}`, meter(now, most)] : "no limit of its own");
  return tiles("limits",
    used("Running", tenant.in_flight, tenant.max_concurrency), used("In its queue", tenant.queued, tenant.max_queue),
    allowance("Requests a minute", tenant.requests_per_minute), allowance("Tokens a minute", tenant.tokens_per_minute));
}

function useTiles(tenant) {
  const spent = (title, { tokens, cost }) => tile(title, `${brief(tokens)} tokens`, known(cost) && `cost ${money(cost)}`);
  const left = ([unit, format, { used, limit, remaining }]) =>
    tile(`Budget for this ${tenant.budget.period}`, `${format(remaining)} left`, [`of ${format(limit)} ${unit}; resets ${clock(tenant.budget.resets_at)}`, meter(used, limit, NEARLY_SPENT)]);
  return tiles("use", spent("Today", tenant.usage.today), spent("This month", tenant.usage.this_month), tenant.budget ? budgetParts(tenant).map(left) : tile("Budget", NONE, "no limit"));
}

function tenantView(route) {
  return using(path`tenants/${route.name}`, (tenant) => [
    heading(tenant.name, tenantPill(tenant), small(tenant.priority, `weight ${tenant.weight}`, tenant.models && `only ${tenant.models.join(", ")}`),
      toolbar(requestsLink({ tenant: tenant.name }, "Its requests"), tenant.source === "api" && [editTenantAction(tenant), removeTenantAction(tenant)])),
    card("refusals", "Why does it get 429?", null, refusalAnswer(tenant), limitTiles(tenant)),
    card("usage", "What has it used?", "on all replicas; days and months in UTC", useTiles(tenant)),
    card("keys", "Keys", null, keyList(tenant, route.query.after)),
  ]);
}
