// At a glance: whether the SLO holds, why not, the key figures and the curves.

const URGENT_FINDINGS = ["errors", "preemptions", "slowed", "incomplete"];
const MOST_NAMED = 5;
const MOST_CURVES = 8;
const LEAST_SUCCESSES = 4;

function headline({ overview: { total, queued }, backends, period }) {
  const judged = total.slo_met + total.slo_missed;
  if (!backends.some((it) => ["up", "warming_up", "ejected"].includes(it.state))) {
    return ["bad", "No backend is serving", "Every request gets a 503 until one is up."];
  } else if (!total.requests && (queued || backends.some((it) => it.in_flight))) {
    return ["idle", "Waiting for a reply", `Requests are under way, but none has ended in the last ${period}.`];
  } else if (!total.requests) {
    return ["idle", "No traffic", `No request came in the last ${period}. Point an OpenAI client at the gateway, and this page fills in.`];
  } else if (total.slo_held === null && total.slo_unjudged_cancelled) {
    const left = `Clients left ${plural(total.slo_unjudged_cancelled, "request")} that did not stream and had no reply by the TTFT target, as on a hung backend.`;
    return ["warn", "The SLO cannot be judged", `${left} To judge those, set an e2e target below the clients' timeout.`];
  } else if (!judged) {
    const why = total.slo_unjudged ? "No target under [slo] applies to them." : "They were refused or cancelled for reasons of their own.";
    return ["idle", "The SLO cannot be judged", `None of ${plural(total.requests, "request")} in the last ${period} counts. ${why}`];
  }
  const unstreamed = total.unstreamed_slo_met + total.unstreamed_slo_missed;
  const ofUnstreamed = unstreamed > 0 && unstreamed < judged ? ` Of those that do not stream, ${count(total.unstreamed_slo_met)} of ${count(unstreamed)} did.` : "";
  const evidence = `${count(total.slo_met)} of ${plural(judged, "request")} met it in the last ${period}, against a target of ${total.slo_percentile}%.${ofUnstreamed}`;
  return total.slo_held ? ["good", "The SLO is holding", evidence] : ["bad", "The SLO is not holding", evidence];
}

function troubles({ overview, backends, experiments, config }) {
  const named = (tone, isSo, what, evidence) => {
    const names = backends.filter(isSo).map((it) => it.name);
    const more = names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : "";
    return names.length > 0 && { tone, text: `${what}: ${names.slice(0, MOST_NAMED).join(", ")}${more}.`, evidence };
  };
  const explainsMisses = (it) => overview.total.slo_held === false && it.kind.startsWith("misses_");
  const stops = experiments.flatMap(({ name, stopped }) =>
    stopped.map(({ arm, reason }) => ({ tone: "warn", text: `The arm ${arm} of ${name} is stopped.`, evidence: `Why: ${reason}.` })));
  return [
    ...overview.findings.filter(explainsMisses).map((it) => ({ tone: "bad", ...it })),
    named("bad", (it) => it.state === "down", "Down", "No answer to health checks."),
    named("bad", (it) => it.state === "ejected", "Ejected", "Health checks pass, but requests fail."),
    named("warn", (it) => it.models.some((model) => model.speed?.slowed), "Slowed", "Work takes much longer than usual, so traffic has shifted away."),
    ...overview.findings.filter((it) => URGENT_FINDINGS.includes(it.kind)).map((it) => ({ tone: "warn", ...it })),
    ...stops,
    config.error && { tone: "warn", text: "The config file did not load, so the old one runs.", evidence: config.error },
    overview.truncated && { tone: "idle", text: "Only the latest 50,000 requests are counted.", evidence: "tailwise report covers any period." },
  ].filter(Boolean);
}

function statusView(data) {
  const [tone, title, evidence] = headline(data);
  document.title = `${title} \u00b7 Tailwise`;
  return [html("h2", { class: tone }, title), html("p", {}, evidence), findingList(troubles(data))];
}

function tilesView({ overview: { total, queued }, backends }) {
  const tile = (title, value, note) => html("div", { class: "card" }, html("h3", {}, title), html("strong", {}, value), small(note));
  const tail = (title, field) => {
    const caveat = total.few_samples.includes(field) ? "; too few for a P99" : "";
    return tile(title, time(total[field].p99), known(total[field].p50) && `median ${time(total[field].p50)}${caveat}`);
  };
  const running = backends.reduce((sum, it) => sum + it.in_flight, 0);
  return [
    tile("Inside the SLO", toned(total.slo_held === false && "bad", decidedAttainment(total)), `${plural(total.errors, "error")}, ${count(total.rejected)} turned away`),
    tail("First token, P99", "ttft_ms"),
    tail("Each later token, P99", "tpot_ms"),
    tile("Output", total.ok ? `${figure(total.output_tokens_per_s)} tok/s` : NONE, total.ok && inContext(total)),
    tile("Running now", count(running), `${count(queued)} waiting for a backend`),
  ];
}

function timelineView({ overview: { timeline, total, window_s } }) {
  const step = window_s / timeline.length;
  const each = step < 60 ? `${step} s` : step === 60 ? "minute" : `${step / 60} minutes`;
  return total.requests > 0 && [
    chart("Requests", `each ${each}; misses in red`, (width) => requestBars(width, timeline), "card"),
    chart("Wait for the first token", `P99 of each ${each}`, (width) => waitLine(width, timeline), "card"),
  ];
}

function curvesView({ overview }) {
  const sound = overview.curves.map((it) => ({ ...it, points: it.points.filter((point) => point.ok >= LEAST_SUCCESSES) }));
  const busiest = sound.filter((it) => it.points.length).sort((a, b) => b.total.ok - a.total.ok);
  if (!busiest.length) return empty("Curves appear once a backend has served a few requests. ", code("tailwise bench"), " sweeps the whole range.");
  const curves = busiest.slice(0, MOST_CURVES).sort((a, b) => a.backend.localeCompare(b.backend));
  curves.forEach((curve, nth) => (curve.series = `s${nth}`));
  const drawn = (title, unit, value, format) =>
    curves.some((it) => it.points.some((point) => value(point))) && chart(title, unit, (width) => curveLines(width, curves, value, format));
  const legend = curves.map((it) => html("span", {}, toned(`dot ${it.series}`, ""), it.backend));
  return [
    html("p", { class: "legend" }, legend, busiest.length > MOST_CURVES && small(`the busiest of ${busiest.length}`)),
    html("div", { class: "charts" },
      drawn("Total output", "tok/s; higher is better", (it) => it.output_tokens_per_s, brief),
      drawn("Speed for each user", "tok/s; higher is better", (it) => it.per_user_tokens_per_s, brief),
      drawn("Wait for the first token", "P99; lower is better", (it) => it.ttft_ms.p99, timeTick),
      drawn("Time for each later token", "P99; lower is better", (it) => it.tpot_ms.p99, timeTick)),
  ];
}
