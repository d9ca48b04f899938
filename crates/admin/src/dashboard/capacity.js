// How much more the fleet can take, and which backend is fastest. Every figure was measured.

const MOST_CURVES = 8;
const LEAST_SUCCESSES = 4;
// A backend with less than this share of the fastest one's speed is named as the slowest.
const NOTABLY_SLOWER = 2 / 3;
// Rates of a minute stray by about a tenth, so only more than that is a real gain.
const WELL_ABOVE = 1.1;
// A model that spills more than this share of its tokens is short of room, whatever its mean rate.
const NOTABLE_SPILL = 0.01;
const LIMITS = { slo: "missed the SLO above that", slots: "all its slots", plateau: "no faster with more" };
const FULL_CAUSES = ["queue", "overloaded"];

// The SLO's causes are of the whole fleet, so with several models the late requests tell whose.
function isOverloaded(model, isOnlyModel) {
  const { state, causes } = session.status.slo;
  if (state !== "failing" || !FULL_CAUSES.includes(causes[0]?.cause)) return false;
  return isOnlyModel || use(withQuery("requests", { model, outcome: "running", verdict: "missed" })).value?.running.some((it) => it.cause === "queue");
}

function room({ model, demand_tokens_per_s: now, batch_tokens_per_s: batch, spilled_tokens_per_s: spilled, inside_slo_tokens_per_s: best, is_limit }, isOnlyModel) {
  if (isOverloaded(model, isOnlyModel)) {
    return ["bad", "No room", `Requests miss the SLO for want of a backend, at ${rate(now)}.`];
  } else if (!known(best)) {
    return ["idle", "Not measured yet", "No backend in service has held the SLO for long enough. tailwise bench finds a limit without waiting for traffic."];
  }
  // A limit that was once seen no longer counts while the SLO holds well above it.
  const isLimit = is_limit && !(session.status.slo.state === "holding" && now - spilled > WELL_ABOVE * best);
  const limit = isLimit ? "Each was at its limit there." : "Not all have been pushed to their limits, so they may take more.";
  const others = [spilled > 0 && `spills ${rate(spilled)} more`, batch > 0 && `fills spare room with ${rate(batch)} of batch work`].filter(Boolean);
  const serves = `${[`It serves ${rate(now - spilled)} now`, ...others].join(", and ")}.`;
  const evidence = `${serves} What its backends have each served inside the SLO adds up to ${rate(best)}. ${limit}`;
  if (spilled > NOTABLE_SPILL * now) return ["warn", `Spilling ${percent(spilled / now)} of its demand`, evidence];
  if (now >= best) return isLimit ? ["warn", "At its limit", evidence] : ["idle", "Busier than it has been measured", evidence];
  if (now * 2 < best) return ["good", `Room for ${count(best - now)} tok/s more`, evidence];
  return [now > 0.9 * best && isLimit ? "warn" : "good", `Room for about ${percent(best / now - 1)} more`, evidence];
}

function standouts(model, backends) {
  const compared = model.backends.filter((it) => (it.fit || it.slowed) && known(it.per_user_tokens_per_s));
  const [fastest, slowest] = [compared[0], compared.at(-1)];
  const speed = (it) => `${rate(it.per_user_tokens_per_s)} for each user, at ${figure(it.mean_concurrency)} at once.`;
  const about = (tone, role, name, evidence) => ({ tone, key: `${role} ${name}`, text: [`${role}: `, backendLink(name), "."], evidence });
  const unfit = backends.filter((it) => trouble(it) && (!it.models.length || it.models.some(({ name }) => name === model.model)));
  const isFull = (it) => it.slots > 0 && it.in_flight >= it.slots;
  const full = backends.filter((it) => isFull(it) && model.backends.some(({ name }) => name === it.name));
  return findingList([
    compared.length > 1 && about("good", "Fastest", fastest.name, speed(fastest)),
    ...unfit.slice(0, MOST_NAMED).map((it) => about("bad", "Holding it back", it.name, `It ${trouble(it)}.`)),
    ...(session.status.slo.waiting > session.status.slo.at_tenant_cap ? full : []).slice(0, MOST_NAMED)
      .map((it) => about("warn", "Full", it.name, `It runs ${it.in_flight} of ${it.slots} while requests wait.`)),
    compared.length > 1 && slowest.per_user_tokens_per_s < NOTABLY_SLOWER * fastest.per_user_tokens_per_s && about("warn", "Slowest", slowest.name, speed(slowest)),
  ]);
}

function capacityAnswer(backends, detail = () => null) {
  return using("capacity", ({ models }) => {
    if (!models.length) return empty("Not measured yet: this comes from the last hour's requests. ", code("tailwise bench"), " finds a limit without them.");
    return models.map((model) => {
      const [tone, title, evidence] = room(model, models.length === 1);
      return html("div", { class: "answer", "data-key": model.model },
        html("h3", {}, toned(tone, title), " ", small(`model ${model.model}`)),
        html("p", { class: "quiet" }, evidence), standouts(model, backends), detail(model));
    });
  });
}

function capacityTable(model) {
  const unmeasured = () => toned("quiet", "not measured");
  const best = ({ inside_slo: level }) =>
    level ? [rate(level.tokens_per_s), small(`${figure(level.concurrency)} at once`, plural(level.requests, "request"))] : unmeasured();
  const perUser = (it) => (known(it.per_user_tokens_per_s) ? [rate(it.per_user_tokens_per_s), small(`${figure(it.mean_concurrency)} at once`)] : unmeasured());
  return table("stacks", [
    ["Backend", (it) => [backendLink(it.name), !it.fit && small(it.slowed ? "slowed; counts for its last minute" : "out of service; does not count")], "text"],
    ["For each user", perUser],
    ["Last minute", (it) => [rate(it.tokens_per_s), meter(it.tokens_per_s, it.inside_slo?.tokens_per_s)]],
    ["Best inside the SLO", best],
    ["Its limit", (it) => LIMITS[it.limit] ?? toned("quiet", "not reached")],
  ], model.backends);
}

function curvesView(overview) {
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
