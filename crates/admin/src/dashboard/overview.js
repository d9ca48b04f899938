// The first view: whether the SLO holds now, why not, and the figures of a period.

const URGENT_FINDINGS = ["errors", "preemptions", "unlike_peers", "incomplete"];
const MOST_NAMED = 5;
const LATEST_EVENTS = 6;
// For so long after a failure, the headline says that the SLO has recovered.
const RECENT_FAILURE_S = 300;
const PERIODS = { "5m": "5 minutes", "15m": "15 minutes", "1h": "hour", "24h": "24 hours" };
const TENANT_CAUSES = ["tenant_cap", "upload", "long_reply"];

const periodOf = ({ query }) => (Object.hasOwn(PERIODS, query.window ?? "") ? query.window : "5m");
const overviewPath = (route) => `overview?window=${periodOf(route)}`;

// A request that took longer than the period still counts towards the SLO.
function withEarlier(row, earlier) {
  if (!earlier.length) return row;
  const sum = (name) => [row, ...earlier].reduce((all, it) => all + it[name], 0);
  const sums = Object.fromEntries(["requests", "errors", "rejected", "slo_met", "slo_missed"].map((name) => [name, sum(name)]));
  const judged = sums.slo_met + sums.slo_missed;
  if (!judged || (row.slo_held === null && row.slo_unjudged_cancelled)) return { ...row, ...sums };
  const [share, target] = [sums.slo_met / judged, Math.max(...[row, ...earlier].map((it) => it.slo_percentile))];
  return { ...row, ...sums, slo_attainment: share, slo_held: share * 100 >= target - 1e-9 };
}

// With only such requests, it has their latencies and rates too.
function rowOf(backend, overview) {
  const [row, ...earlier] = overview ? [...overview.groups, ...overview.began_earlier].filter((it) => it.backend === backend) : [];
  return row && withEarlier(row, earlier);
}

function periodChoice(route) {
  const onchange = (event) => go(withQuery(route.path, { window: event.target.value }));
  return html("label", { class: "period" }, "Last ", choice("window", PERIODS, periodOf(route), onchange));
}

function sloHeadline() {
  const { now, slo } = session.status;
  const { met, missed, late, failure, window_s: seconds } = slo;
  const ended = met + missed > 0 ? `${count(met)} of ${plural(met + missed, "request")} met it in the last ${seconds} s, against a target of ${slo.percentile}%.` : "";
  const stillLate = late ? `${plural(late, "request")} ${late === 1 ? "has" : "have"} not ended and ${late === 1 ? "is" : "are"} already late.` : "";
  const evidence = `${stillLate} ${ended}`.trim();
  if (slo.state === "failing") return ["bad", "The SLO is not holding", `Since ${when(failure.from)}. ${evidence}`];
  const recovery = failure ? ` It recovered at ${when(failure.until)}, after failing for ${span(failure.until - failure.from)}.` : "";
  if (slo.state === "holding") {
    return ["good", failure && now - failure.until < RECENT_FAILURE_S ? "The SLO is holding again" : "The SLO is holding", evidence + recovery];
  } else if (slo.state === "undecided") {
    const left = `Clients left ${plural(slo.undecided, "request")} that did not stream and had no reply by the TTFT target, as on a hung backend.`;
    return ["warn", "The SLO cannot be judged", `${left} To judge those, set an e2e target below the clients' timeout.`];
  } else if (slo.unjudged) {
    return ["idle", "The SLO cannot be judged", `No target under [slo] applies to the ${plural(slo.unjudged, "request")} of the last ${seconds} s.`];
  }
  const last = failure ? ` The SLO last failed from ${clock(failure.from)} to ${clock(failure.until)}.` : "";
  if (slo.batch + slo.batch_waiting && !slo.waiting) return ["idle", "Batch work", `It has no targets, and no other request that counts has ended in the last ${seconds} s.${last}`];
  if (slo.running + slo.waiting) return ["idle", "Waiting for a reply", `Requests are under way, and none is known to be late.${last}`];
  return ["idle", "No traffic", `No request that counts has ended in the last ${seconds} s.${last}`];
}

function missCauses() {
  const { state, causes, missed, late } = session.status.slo;
  const filterOf = ({ cause, name }) => (FULL_CAUSES.includes(cause) ? {} : { [TENANT_CAUSES.includes(cause) ? "tenant" : "backend"]: name });
  return (state === "failing" ? causes : []).map((it) => ({
    tone: "bad",
    key: `${it.cause} ${it.name}`,
    text: it.text,
    evidence: it.requests <= missed + late && `${count(it.requests)} of ${count(missed + late)} that are late or missed.`,
    action: requestsLink({ ...filterOf(it), verdict: "missed" }, "See them"),
  }));
}

function troubles(backends, overview) {
  const troubled = backends.filter(trouble);
  const ofBackend = (it) => ({
    tone: it.cause || it.state === "down" ? "bad" : "warn",
    key: `backend ${it.name}`,
    text: [backendLink(it.name), ` ${trouble(it)}.`],
    evidence: it.cause && `Since ${when(it.since)}: ${it.cause}.`,
  });
  const diagnosed = backends.flatMap((it) => it.findings.map((finding) => ({ ...finding, tone: "warn", action: link(path`backends/${it.name}`, "See it") })));
  const stops = (use("experiments").value?.experiments ?? []).flatMap(({ name, stopped }) =>
    stopped.map(({ arm, reason }) => ({ tone: "warn", text: [`The arm ${arm} of `, link(path`experiments/${name}`, name), " is stopped."], evidence: `Why: ${reason}.` })));
  const isNew = (finding) => URGENT_FINDINGS.includes(finding.kind) && !diagnosed.some((it) => it.kind === finding.kind);
  const configError = use("config").value?.error;
  return [
    ...troubled.slice(0, MOST_NAMED).map(ofBackend),
    troubled.length > MOST_NAMED && { tone: "bad", text: link("backends", `${troubled.length - MOST_NAMED} more backends are in trouble.`) },
    ...diagnosed.slice(0, MOST_NAMED),
    ...(overview?.findings ?? []).filter(isNew).slice(0, MOST_NAMED).map((it) => ({ tone: "warn", ...it })),
    ...stops,
    configError && { tone: "warn", text: "The config file did not load, so the old one runs.", evidence: configError },
  ];
}

function statusCard(backends, overview) {
  const { running, waiting, at_tenant_cap: capped, longest_wait_ms: longest, late, batch_waiting: batch } = session.status.slo;
  const isServing = backends.some((it) => ["up", "warming_up", "ejected"].includes(it.state));
  const [tone, title, evidence] = isServing ? sloHeadline() : ["bad", "No backend is serving", "Every request gets a 503 until one is up."];
  const waits = waiting ? [`the longest for ${time(longest)}`, capped > 0 && `; ${count(capped)} at a tenant's cap`] : "none is queued";
  return html("section", { id: "status", class: `card ${tone}`, "data-key": "status" },
    html("div", {}, html("h1", {}, title), html("p", {}, evidence), findingList([...missCauses(), ...troubles(backends, overview)])),
    tiles("now",
      tile("Running", requestsLink({ outcome: "running" }, count(running)), "on a backend"),
      tile("Waiting", toned(waiting && "warn", count(waiting)), [waits, batch > 0 && `; ${plural(batch, "batch request")} besides`]),
      tile("Already late", late ? html("span", { class: "bad" }, requestsLink({ outcome: "running", verdict: "missed" }, count(late))) : "0", "and not ended")));
}

function periodTiles(total) {
  const tail = (title, name) => {
    const caveat = total.few_samples.includes(name) ? "; too few for a P99" : "";
    return tile(title, time(total[name].p99), known(total[name].p50) && `median ${time(total[name].p50)}${caveat}`);
  };
  return tiles("figures",
    tile("Inside the SLO", toned(total.slo_held === false && "bad", decidedAttainment(total)),
      `${plural(total.requests, "request")}; ${plural(total.errors, "error")}, ${count(total.rejected)} turned away`),
    tail("First token, P99", "ttft_ms"),
    tail("Each later token, P99", "tpot_ms"),
    tile("Output", total.ok ? rate(total.output_tokens_per_s) : NONE, total.ok > 0 && inContext(total)));
}

function periodFigures(overview) {
  const { timeline, window_s: seconds, truncated, findings } = overview;
  const total = withEarlier(overview.total, overview.began_earlier);
  if (!total.requests) return empty("No request has ended in this period. Point an OpenAI client at the gateway, and this fills in.");
  const step = seconds / timeline.length;
  const each = { 60: "minute", 3600: "hour" }[step] ?? span(step);
  return [
    periodTiles(total),
    findingList([
      ...findings.filter((it) => total.slo_held === false && it.kind.startsWith("misses_")).map((it) => ({ tone: "warn", ...it })),
      truncated && { tone: "idle", text: "Only the latest 50,000 requests are counted.", evidence: "The last 24 hours, and tailwise report, count all." },
    ]),
    html("div", { class: "charts", "data-key": "charts" },
      chart("Requests", `each ${each}; misses in red`, (width) => requestBars(width, timeline)),
      chart("Wait for the first token", `P99 of each ${each}`, (width) => waitLine(width, timeline))),
  ];
}

function overviewView(route) {
  const overview = use(overviewPath(route)).value;
  return using("backends", ({ backends }) => [
    statusCard(backends, overview),
    html("div", { class: "pair", "data-key": "pair" },
      card("capacity", "How much more can it take?", link("backends", "By backend"), capacityAnswer(backends)),
      card("events", "What has happened?", link("events", "All events"), eventList({ limit: LATEST_EVENTS }))),
    card("period", null, null, html("div", { class: "heading" }, html("h2", {}, "Traffic"), periodChoice(route)), using(overviewPath(route), periodFigures)),
    card("backends", "Backends", `over the last ${PERIODS[periodOf(route)]}`, backendsTable(backends, overview)),
  ]);
}
