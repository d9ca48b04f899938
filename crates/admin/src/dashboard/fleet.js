// The backends and the tenants.

const STATE_TONES = { up: "good", warming_up: "accent", down: "bad", ejected: "bad" };
const MOST_TENANTS = 50;

const useOf = (used, limit) => [known(limit) ? `${count(used)} of ${count(limit)}` : count(used), meter(used, limit)];

function backendsView({ backends, overview }) {
  if (!backends.length) return empty("Every backend has been removed. Add one with ", code("PUT /api/backends/{name}"), ".");
  const groups = new Map(overview.groups.map((row) => [row.backend, row]));
  const served = (value) => (backend) => (groups.has(backend.name) ? value(groups.get(backend.name)) : NONE);
  const speed = (field) => (backend) => {
    const measured = backend.models.filter((model) => model.speed?.[field]);
    const line = (model) => html("div", {}, `${count(model.speed[field])} tok/s`, backend.models.length > 1 && small(model.name));
    return measured.length ? measured.map(line) : toned("quiet", "not measured");
  };
  const state = (backend) => {
    const slowdown = Math.max(0, ...backend.models.filter((it) => it.speed?.slowed).map((it) => it.speed.slowdown));
    if (backend.state === "up" && slowdown) return pill("warn", `${figure(slowdown)}\u00d7 slower`);
    return pill(STATE_TONES[backend.state] ?? "idle", backend.state.replace("_", " "));
  };
  return table("stacks", [
    ["Backend", (it) => [html("b", {}, it.name), small([it.engine ?? it.url, it.version].filter(Boolean).join(" "), ...Object.values(it.labels))], "text"],
    ["State", state, "text"],
    ["Running", (it) => [useOf(it.in_flight, it.slots), it.outside_requests > 0 && small(`${it.outside_requests} from outside`)]],
    ["KV use", (it) => percent(it.kv_usage)],
    ["Prefill", speed("prefill_tokens_per_s")],
    ["Decode, alone", speed("decode_tokens_per_s")],
    ["Requests", served((row) => [count(row.requests), row.errors > 0 && html("small", { class: "bad" }, plural(row.errors, "error"))])],
    ["Cache hits", served((row) => percent(row.cache_hit_rate))],
    ["TTFT P99", served((row) => time(row.ttft_ms.p99))],
    ["In SLO", served((row) => toned(row.slo_held === false && "bad", decidedAttainment(row)))],
  ], backends);
}

function tenantsView({ tenants }) {
  if (!tenants.length) {
    return empty("There are no tenants, so all callers share the fleet as one. ", code("tailwise key new NAME"), " prints a key and its config.");
  }
  const allowance = (limit) =>
    limit ? [`${brief(limit.remaining)} left`, small(`of ${brief(limit.limit)} a minute`)] : toned("quiet", "no limit");
  const limited = ({ concurrency_limited: cap, rate_limited: rate }) =>
    cap + rate ? [toned("warn", count(cap + rate)), small(cap && `${count(cap)} at its cap`, rate && `${count(rate)} by rate`)] : "0";
  return [
    table("stacks", [
      ["Tenant", (it) => [html("b", {}, it.name), small(it.priority, `weight ${it.weight}`)], "text"],
      ["Running", (it) => useOf(it.in_flight, it.max_concurrency)],
      ["In its queue", (it) => toned(it.queued && "warn", count(it.queued))],
      ["Request limit", (it) => allowance(it.requests_per_minute)],
      ["Token limit", (it) => allowance(it.tokens_per_minute)],
      ["Requests", (it) => count(Object.values(it.requests).reduce((sum, each) => sum + each))],
      ["429s", limited],
      ["In SLO", (it) => attainment(it.slo_attainment)],
    ], [...tenants].sort((a, b) => a.name.localeCompare(b.name))),
    tenants.length === MOST_TENANTS && small(`The ${MOST_TENANTS} with the most requests. /api/tenants has all, in pages.`),
  ];
}
