// The backends, and one backend with the cause of its state.

const STATE_TONES = { up: "good", warming_up: "accent", down: "bad", ejected: "bad" };

const slowdownOf = (backend) => Math.max(0, ...backend.models.filter((it) => it.speed?.slowed).map((it) => it.speed.slowdown));
const engineOf = (backend) => [backend.engine, backend.version].filter(Boolean).join(" ");
const isDrained = (backend) => ["draining", "drained"].includes(backend.state);

// What is wrong with it, to follow its name. A drain is the operator's own doing.
function trouble(backend) {
  if (["down", "ejected"].includes(backend.state)) return `is ${backend.state}`;
  return backend.state === "up" && slowdownOf(backend) > 0 && `has slowed, and takes ${figure(slowdownOf(backend))} times as long as usual`;
}

function statePill(backend) {
  if (backend.state === "up" && slowdownOf(backend)) return pill("warn", `${figure(slowdownOf(backend))}\u00d7 slower`);
  return pill(STATE_TONES[backend.state] ?? "idle", spaced(backend.state));
}

function drainAction(backend, backends) {
  const { name, in_flight: running, models } = backend;
  if (backend.state === "leaving") return null;
  if (isDrained(backend)) {
    const text = "It gets requests again, few at first.";
    return action("Resume", { title: `Resume ${name}?`, text, verb: "Resume", run: () => api(path`backends/${name}/resume`, "POST") });
  }
  const others = backends.filter((it) => it.name !== name && ["up", "warming_up"].includes(it.state));
  const orphans = models.map((it) => it.name).filter((model) => !others.some((it) => it.models.some((own) => own.name === model)));
  const warning = orphans.length > 0 && html("b", { class: "bad" }, ` No other backend that is up serves ${orphans.slice(0, MOST_NAMED).join(", ")}.`);
  return action("Drain", {
    title: `Drain ${name}?`,
    text: [`It gets no new requests until you resume it, even after a restart. It has ${plural(running, "request")} to finish.`, warning],
    verb: "Drain",
    isHarmful: true,
    run: () => api(path`backends/${name}/drain`, "POST"),
  });
}

function backendsTable(backends, overview, hasActions) {
  if (!backends.length) return empty("Every backend has been removed. Add one with ", code("tailwise admin add"), ".");
  const rows = new Map(backends.map(({ name }) => [name, rowOf(name, overview)]));
  const served = (value) => (backend) => (rows.get(backend.name) ? value(rows.get(backend.name)) : NONE);
  const notes = (it) => [
    it.state !== "up" && small(`since ${clock(it.since)}`, it.cause),
    it.findings.length > 0 && html("small", { class: "warn" }, it.findings.map(({ kind }) => spaced(kind)).join(", ")),
  ];
  return table("stacks", [
    ["Backend", (it) => [html("b", {}, backendLink(it.name)), small(engineOf(it) || it.url, ...Object.values(it.labels))], "text"],
    ["State", (it) => [statePill(it), notes(it)], "text wide"],
    ["Running", (it) => [useOf(it.in_flight, it.slots), it.outside_requests > 0 && small(`${it.outside_requests} from outside`)]],
    ["KV use", (it) => percent(it.kv_usage)],
    ["Requests", served((row) => [count(row.requests), row.errors > 0 && html("small", { class: "bad" }, plural(row.errors, "error"))])],
    ["Cache hits", served((row) => percent(row.cache_hit_rate))],
    ["TTFT P99", served((row) => time(row.ttft_ms.p99))],
    ["TPOT P50", served((row) => time(row.tpot_ms.p50))],
    ["In SLO", served((row) => toned(row.slo_held === false && "bad", decidedAttainment(row)))],
    hasActions && mayChange() && ["", (it) => drainAction(it, backends)],
  ], backends);
}

function backendsView(route) {
  return [
    heading("Backends", periodChoice(route)),
    using("backends", ({ backends }) => [
      card("backends", null, null, backendsTable(backends, use(overviewPath(route)).value, true)),
      card("capacity", "How much more can it take?", "from the last hour's requests", capacityAnswer(backends, capacityTable)),
      card("curves", "As load grows", "a hollow point missed the SLO", using(overviewPath(route), curvesView)),
    ]),
  ];
}

function backendState(backend) {
  const { name, state, since, cause, findings, warm_up_allowance: allowance } = backend;
  const detail = {
    down: `Why: ${cause ?? "it has not answered its first health check yet"}.`,
    ejected: `Why: ${cause}.`,
    draining: `It has ${plural(backend.in_flight, "request")} left to finish.`,
    drained: "It runs no request of this gateway's, and may be restarted.",
    warming_up: `It gets ${plural(allowance, "request")} at once for now.`,
  }[state];
  return card("state", null, null,
    html("h2", { class: trouble(backend) && (state === "up" ? "warn" : "bad") }, `${name} ${trouble(backend) || `is ${spaced(state)}`}`),
    html("p", {}, `${state === "up" ? "Up since" : "Since"} ${when(since)}. `, detail),
    findingList(findings.map((it) => ({ tone: "warn", ...it }))));
}

function backendFacts(backend) {
  const model = (it) => html("div", {}, it.name, " ", small(it.backend_model !== it.name && `as ${it.backend_model}`, it.context && `context ${count(it.context)}`, !it.loaded && "not loaded", it.load_time_ms > 0 && `loads in ${figure(it.load_time_ms / 1000)} s`));
  return facts(
    ["URL", code(backend.url)],
    ["Engine", engineOf(backend)],
    ["Running", useOf(backend.in_flight, backend.slots)],
    ["From outside", backend.outside_requests > 0 && count(backend.outside_requests)],
    ["KV use", percent(backend.kv_usage)],
    ["KV tokens", count(backend.kv_tokens)],
    ["Labels", Object.entries(backend.labels).map((it) => it.join("=")).join(", ")],
    ["Room for", backend.max_models > 0 && plural(backend.max_models, "model")],
    ["Models", backend.models.length > 0 && backend.models.map(model)],
    ["Requests", [requestsLink({ backend: backend.name }, "All"), " \u00b7 ", requestsLink({ backend: backend.name, verdict: "missed" }, "Misses")]]);
}

function backendView(route) {
  const served = (overview) => {
    const row = rowOf(route.name, overview);
    return row ? periodTiles(row) : empty("It has served no request in this period.");
  };
  const events = card("events", "What has happened to it?", null, eventList({ backend: route.name }));
  return using("backends", ({ backends }) => {
    const backend = backends.find((it) => it.name === route.name);
    if (!backend) return [heading(route.name), empty("No backend has this name."), events];
    return [
      heading(backend.name, statePill(backend), toolbar(drainAction(backend, backends))),
      backendState(backend),
      html("div", { class: "pair" }, card("facts", "What is it?", null, backendFacts(backend)), events),
      card("period", null, null, html("div", { class: "heading" }, html("h2", {}, "Traffic"), periodChoice(route)), using(overviewPath(route), served)),
    ];
  });
}
