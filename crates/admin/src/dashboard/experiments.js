// Each experiment's verdict, intervals and figures.

const METRICS = { slo_attainment: "SLO attainment", ttft: "TTFT", tpot: "TPOT", e2e: "End-to-end time" };
const VERDICT_TONES = { winner: "good", equivalent: "accent", undecided: "idle", invalid: "bad" };
const STANDING_TONES = { better: "good", worse: "bad", equivalent: "accent", undecided: "idle" };

const signed = (format) => (value) => (known(value) ? `${value < 0 ? "\u2212" : value > 0 ? "+" : ""}${format(Math.abs(value))}` : "?");
const points = (share) => `${figure(share * 100)} pts`;
const range = ({ low, high }, format) => `${signed(format)(low)} to ${signed(format)(high)}`;

// The label, the key in `differences`, the formats of a value and of a difference, and whether more is better.
const ARM_FIGURES = [
  ["Inside the SLO", "slo_attainment", attainment, points, 1],
  ["Failed or failed over", "error_rate", (it) => (known(it) ? `${figure(it * 100)}%` : NONE), points, -1],
  ...[["TTFT", "ttft"], ["TPOT", "tpot"], ["End-to-end", "e2e"]].flatMap(([name, field]) =>
    ["p50", "p95", "p99"].map((rank) => [`${name} ${rank.toUpperCase()}`, `${field}_ms.${rank}`, time, time, -1])),
  ["Tok/s for each user", "per_user_tokens_per_s", figure, figure, 1],
  ["Requests at once", "mean_concurrency", figure, figure, 0],
  ["Output tokens", "mean_output_tokens", figure, figure, 0],
  ["Cache hits", "cache_hit_rate", percent, points, 0],
];

function armsTable({ arms, unfair }) {
  const counted = (label, value) => ({ label, value, difference: () => null });
  const compared = ([label, key, format, differenceFormat, gain]) => ({
    label,
    value: (arm) => format(key.split(".").reduce((part, name) => part[name], arm)),
    difference: ({ differences: { [key]: interval } }) => {
      if (!interval) return null;
      const isClear = !unfair && gain && interval.low * interval.high > 0;
      const tone = isClear && (interval.estimate * gain > 0 ? "good" : "bad");
      const bounds = known(interval.low) || known(interval.high) ? range(interval, differenceFormat) : "too few to bound";
      return [toned(tone, signed(differenceFormat)(interval.estimate)), " ", toned("quiet", `(${bounds})`)];
    },
  });
  const rows = [
    counted("Share", (it) => percent(it.share)),
    counted("Conversations", (it) => count(it.conversations)),
    counted("Requests", (it) => count(it.requests)),
    ...ARM_FIGURES.map(compared),
  ];
  const columns = arms.flatMap((arm) => {
    const own = [`${arm.name}${arm.control ? " (control)" : arm.shadow ? " (shadow)" : ""}`, (row) => row.value(arm)];
    return arm.control ? [own] : [own, ["Difference (95% interval)", (row) => row.difference(arm)]];
  });
  return table(null, [["", (row) => row.label, "text"], ...columns], rows);
}

function effectCharts({ arms, by_concurrency, metric, margin }) {
  const isShare = metric === "slo_attainment";
  const format = isShare ? points : (it) => `${figure(it * 100)}%`;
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
    drawn(METRICS[metric], `${isShare ? "right" : "left"} is better; grey is the margin`, arms.map((it) => row(it.name, it.comparison)).filter(Boolean)),
    drawn("At matched concurrency", "on one backend", by_concurrency.flatMap(atLevel).filter(Boolean)));
}

function experimentView(report, onResume) {
  const { name, model, epoch, started_at, verdict, winner, stopped, findings, unfair } = report;
  const stops = stopped.map(({ arm, at, reason }) => ({
    tone: "bad",
    text: `${arm} was stopped at ${clock(at)}, and the control has its users.`,
    evidence: `Why: ${reason}.`,
    action: html("button", { click: () => onResume(name, arm), "data-key": `${name} ${arm}` }, `Resume ${arm}`),
  }));
  const caveats = findings.filter((it) => it.kind !== "arm_stopped").map((it) => ({ tone: "warn", ...it }));
  const since = new Date(started_at * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
  const sampled = report.sampled_one_in > 1 && `one conversation in ${report.sampled_one_in}`;
  return html("article", { class: "experiment" },
    html("h3", {}, name, pill(VERDICT_TONES[verdict], winner ? "winner" : verdict), unfair && pill("warn", "unfair"), " ", small(`model ${model}`, `epoch ${epoch}, since ${since}`, sampled)),
    html("p", {}, report.summary),
    findingList([...stops, ...caveats]),
    report.arms.some((it) => it.requests) && html("div", { class: "charts" }, armsTable(report), effectCharts(report)));
}

function experimentsView({ experiments }, { onResume }) {
  if (!experiments.length) return empty("No experiment is running. An ", code("[experiments.NAME]"), " table in the config compares engines on live traffic.");
  return experiments.map((report) => experimentView(report, onResume));
}
