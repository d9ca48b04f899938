// Each experiment's verdict, intervals and figures.

const METRICS = { slo_attainment: "SLO attainment", ttft: "TTFT", tpot: "TPOT", e2e: "End-to-end time", feedback: "Feedback", throughput: "Throughput", cost: "Cost" };
// Their effects are differences in points. The others' are shares of the control's value.
const SHARE_METRICS = ["slo_attainment", "feedback"];
const MORE_IS_BETTER = [...SHARE_METRICS, "throughput"];
// Findings that stand beside the buttons which act on them.
const SHOWN_WITH_ARMS = ["arm_stopped", "rollout"];
const VERDICT_TONES = { winner: "good", equivalent: "accent", undecided: "idle", invalid: "bad" };
const STANDING_TONES = { better: "good", worse: "bad", equivalent: "accent", undecided: "idle" };

const signed = (format) => (value) => (known(value) ? `${value < 0 ? "\u2212" : value > 0 ? "+" : ""}${format(Math.abs(value))}` : "?");
const points = (share) => `${figure(share * 100)} pts`;
const fine = (share) => (known(share) ? `${figure(share * 100)}%` : NONE);
const metricName = (metric) => METRICS[metric] ?? `${METRICS[metric.slice(0, -4)]} ${metric.slice(-3).toUpperCase()}`;
const range = ({ low, high }, format) => `${signed(format)(low)} to ${signed(format)(high)}`;

// The label, the key in `differences`, the formats of a value and of a difference, and whether more is better.
const ARM_FIGURES = [
  ["Inside the SLO", "slo_attainment", attainment, points, 1],
  ["Failed or failed over", "error_rate", fine, points, -1],
  ["Feedback", "feedback", fine, points, 1],
  ["Agrees with the control", "agreement", fine, points, 0],
  ["Empty replies", "empty_rate", fine, points, -1],
  ["Malformed replies", "malformed_rate", fine, points, -1],
  ["Replies that loop", "looped_rate", fine, points, -1],
  ["Replies cut off", "cut_off_rate", fine, points, 0],
  ["Cost of a request", "cost_per_request", money, money, -1],
  ...[["TTFT", "ttft"], ["TPOT", "tpot"], ["End-to-end", "e2e"]].flatMap(([name, key]) =>
    ["p50", "p95", "p99"].map((rank) => [`${name} ${rank.toUpperCase()}`, `${key}_ms.${rank}`, time, time, -1])),
  ["Tok/s for each user", "per_user_tokens_per_s", figure, figure, 1],
  ["Requests at once", "mean_concurrency", figure, figure, 0],
  ["Output tokens", "mean_output_tokens", figure, figure, 0],
  ["Cache hits", "cache_hit_rate", percent, points, 0],
];

function armsTable({ arms, unfair }) {
  const counted = (label, value) => ({ label, value, difference: () => null });
  const valueOf = (arm, key) => key.split(".").reduce((part, name) => part[name], arm);
  const compared = ([label, key, format, differenceFormat, gain]) => ({
    label,
    value: (arm) => format(valueOf(arm, key)),
    difference: ({ differences: { [key]: interval } }) => {
      if (!interval) return null;
      const isClear = !unfair && gain && interval.low * interval.high > 0;
      const tone = isClear && (interval.estimate * gain > 0 ? "good" : "bad");
      const bounds = known(interval.low) || known(interval.high) ? range(interval, differenceFormat) : "too few to bound";
      return [toned(tone, signed(differenceFormat)(interval.estimate)), " ", toned("quiet", `(${bounds})`)];
    },
  });
  const rows = [
    counted("Conversations", (it) => count(it.conversations)),
    counted("Requests", (it) => count(it.requests)),
    ...ARM_FIGURES.filter(([, key]) => arms.some((arm) => known(valueOf(arm, key)))).map(compared),
  ];
  const columns = arms.flatMap((arm) => {
    const own = [`${arm.name}${arm.control ? " (control)" : arm.shadow ? " (shadow)" : ""}`, (row) => row.value(arm)];
    return arm.control ? [own] : [own, ["Difference (95% interval)", (row) => row.difference(arm)]];
  });
  return table(null, [["", (row) => row.label, "text nowrap"], ...columns], rows, (row) => row.label);
}

function effectCharts({ arms, by_concurrency, metric, margin }) {
  const isShare = SHARE_METRICS.includes(metric);
  const format = isShare ? points : fine;
  const row = (name, comparison) => comparison?.effect && {
    label: `${name}: ${signed(format)(comparison.effect.estimate)} (${range(comparison.effect, format)})`,
    tone: STANDING_TONES[comparison.standing],
    effect: comparison.effect,
  };
  const atLevel = ({ from, to, arms: here }) =>
    here.map((it) => row(`${arms.length > 2 ? `${it.name}, ` : ""}${from === to ? to : `${from}\u2013${to}`} at once`, it.comparison));
  const tick = signed((it) => `${brief(it * 100)}${isShare ? " pts" : "%"}`);
  const drawn = (title, unit, rows) => rows.length > 0 && chart(title, unit, (width) => intervalBars(width, rows, margin, tick));
  return html("div", {},
    drawn(metricName(metric), `${MORE_IS_BETTER.includes(metric) ? "right" : "left"} is better; grey is the margin`, arms.map((it) => row(it.name, it.comparison)).filter(Boolean)),
    drawn("At matched concurrency", "on one backend", by_concurrency.flatMap(atLevel).filter(Boolean)));
}

function experimentCard(report) {
  const { name, model, epoch, started_at: since, verdict, findings, unfair, headline, summary, not_compared: left } = report;
  const caveats = findings.filter((it) => !SHOWN_WITH_ARMS.includes(it.kind) && !summary.includes(it.text)).map((it) => ({ tone: "warn", ...it }));
  const sampled = report.sampled_one_in > 1 && `one conversation in ${report.sampled_one_in}`;
  return html("article", { class: "card experiment", "data-key": name },
    html("h2", {}, link(path`experiments/${name}`, name), pill(VERDICT_TONES[verdict], verdict), unfair && pill("warn", "unfair"), " ", small(`model ${model}`, `epoch ${epoch}, since ${clock(since)}`, sampled)),
    html("p", { class: "lead" }, headline),
    html("p", { class: "quiet" }, ["undecided", "invalid"].includes(verdict) && summary, left.length > 0 && ` Not compared: ${left.join("; ")}.`),
    findingList([rolloutNote(report), ...caveats]),
    armControls(report),
    report.arms.some((it) => it.requests) && html("div", { class: "charts" }, armsTable(report), effectCharts(report)));
}

function experimentsView({ name }) {
  const none = () => empty("No experiment is running. An ", code("[experiments.NAME]"), " table in the config compares engines on live traffic.");
  const all = ({ experiments }) => (experiments.length ? experiments.map(experimentCard) : none());
  return [heading("Experiments", small("figures are of the whole epoch")), name ? using(path`experiments/${name}`, experimentCard) : using("experiments", all)];
}
