// Charts are drawn at their real width, so that their text stays legible on any screen.

const PLOT = { left: 52, top: 8, right: 8, bottom: 22 };

// `draw` gets the width once the figure is in the page.
function chart(title, unit, draw, kind) {
  const labelled = (width) => fill(draw(width), { role: "img", "aria-label": `${title}, ${unit}` }, []);
  return html("figure", { class: kind }, html("figcaption", {}, title, " ", small(unit)), html("div", { class: "plot", draw: labelled }));
}

function drawCharts() {
  for (const plot of document.querySelectorAll(".plot")) patch(plot, plot.draw(plot.clientWidth));
}

// Up to 1, 2 or 5 times a power of ten.
function roundStep(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((it) => it * decade).find((it) => it >= value);
}

// A picture with its grid, and the functions that place a share of the width and a value on it.
function axes(width, height, highest, format, leastStep = 0) {
  const step = Math.max(roundStep((highest || 1) / 4), leastStep);
  const steps = Math.ceil((highest || 1) / step);
  const x = (share) => PLOT.left + share * (width - PLOT.left - PLOT.right);
  const y = (value) => height - PLOT.bottom - (value / (steps * step)) * (height - PLOT.bottom - PLOT.top);
  const picture = svg("svg", { width, height });
  for (let nth = 0; nth <= steps; nth++) {
    const at = y(nth * step);
    picture.append(
      svg("line", { x1: x(0), x2: x(1), y1: at, y2: at }),
      svg("text", { x: x(0) - 8, y: at + 4, "text-anchor": "end" }, format(nth * step)),
    );
  }
  const label = (share, text) => {
    const anchor = share === 0 ? "start" : share === 1 ? "end" : "middle";
    picture.append(svg("text", { x: x(share), y: height - 4, "text-anchor": anchor }, text));
  };
  return { picture, x, y, label };
}

const timeTick = (ms) => (ms >= 1000 ? `${brief(ms / 1000)} s` : ms ? `${brief(ms)} ms` : "0");

function overTime(width, timeline, highest, format, leastStep) {
  const plot = axes(width, 140, highest, format, leastStep);
  plot.label(0, clock(timeline[0].start));
  plot.label(0.5, clock(timeline[timeline.length >> 1].start));
  plot.label(1, "now");
  return plot;
}

function requestBars(width, timeline) {
  const { picture, x, y } = overTime(width, timeline, Math.max(...timeline.map((it) => it.requests)), brief, 1);
  const slot = (x(1) - x(0)) / timeline.length;
  timeline.forEach((step, nth) => {
    const bar = (tone, from, to) =>
      to > from && svg("rect", { class: tone, x: x(0) + nth * slot, width: slot * 0.75, y: y(to), height: Math.max(1, y(from) - y(to)) });
    const judged = step.slo_met + step.slo_missed;
    const tip = `${clock(step.start)}: ${step.slo_met} met, ${step.slo_missed} missed, ${step.requests - judged} not judged`;
    const bars = [bar("accent", step.slo_missed, judged), bar("idle", judged, step.requests), bar("bad", 0, step.slo_missed)];
    picture.append(svg("g", {}, svg("title", {}, tip), bars));
  });
  return picture;
}

function waitLine(width, timeline) {
  const slowest = Math.max(...timeline.map((it) => it.ttft_p99_ms ?? 0));
  const target = Math.min(...timeline.map((it) => it.ttft_target_ms ?? Infinity));
  const showsTarget = target <= 4 * slowest;
  const { picture, x, y } = overTime(width, timeline, Math.max(slowest, showsTarget ? target : 0), timeTick);
  if (showsTarget) {
    picture.append(
      svg("line", { class: "target", x1: x(0), x2: x(1), y1: y(target), y2: y(target) }),
      svg("text", { x: x(0) + 4, y: y(target) + (y(target) < 30 ? 13 : -5) }, `strictest target ${timeTick(target)}`),
    );
  }
  const places = timeline.map((step, nth) => known(step.ttft_p99_ms) && [x((nth + 0.5) / timeline.length), y(step.ttft_p99_ms)]);
  const marks = places.map((place, nth) => place && [
    places[nth - 1] && svg("polyline", { points: `${places[nth - 1]} ${place}` }),
    svg("circle", { cx: place[0], cy: place[1], r: 1.5 }, svg("title", {}, `${clock(timeline[nth].start)}: ${time(timeline[nth].ttft_p99_ms)}`)),
  ]);
  picture.append(svg("g", { class: "accent" }, marks));
  return picture;
}

// Against concurrency, on an axis that doubles.
function curveLines(width, curves, value, format) {
  const all = curves.flatMap((curve) => curve.points);
  const doublings = Math.ceil(Math.log2(Math.max(2, ...all.map((it) => it.mean_concurrency))));
  const { picture, x, y, label } = axes(width, 190, Math.max(...all.map((it) => value(it) ?? 0)), format);
  for (let nth = 0; nth <= doublings; nth++) label(nth / doublings, nth ? `${2 ** nth}` : "1 at once");
  for (const { backend, points, series } of curves) {
    const shown = points.filter((it) => known(value(it)));
    const place = (row) => [x(Math.log2(Math.max(1, row.mean_concurrency)) / doublings), y(value(row))];
    const dot = (row) => {
      const tip = `${backend}: ${figure(row.output_tokens_per_s)} tok/s; ${inContext(row)}; TTFT P99 ${time(row.ttft_ms.p99)} over ${plural(row.ok, "request")}`;
      const [cx, cy] = place(row);
      return svg("circle", { cx, cy, r: 3.5, class: row.slo_held === false ? "missed" : null }, svg("title", {}, tip));
    };
    picture.append(svg("g", { class: series }, svg("polyline", { points: shown.map(place).join(" ") }), shown.map(dot)));
  }
  return picture;
}

// Each row is { label, tone, effect }. An end that is far off or not bounded runs off the side.
function intervalBars(width, rows, margin, format) {
  const ends = rows.flatMap(({ effect }) => [effect.estimate, effect.low ?? 0, effect.high ?? 0]);
  const furthest = Math.max(...rows.map(({ effect }) => Math.abs(effect.estimate)));
  const reach = roundStep(Math.max(2 * margin, 1.2 * furthest, Math.min(1, Math.max(...ends.map(Math.abs)))));
  const x = (value) => (width * (Math.max(-reach, Math.min(reach, value)) + reach)) / (2 * reach);
  const bottom = rows.length * 40;
  const bar = ({ label, tone, effect }, nth) => {
    const [top, low, high] = [nth * 40, x(effect.low ?? -reach), x(effect.high ?? reach)];
    return svg("g", { class: tone },
      svg("rect", { class: "margin", x: x(-margin), width: x(margin) - x(-margin), y: top + 18, height: 20 }),
      svg("line", { class: "zero", x1: x(0), x2: x(0), y1: top + 18, y2: top + 38 }),
      svg("text", { x: 0, y: top + 13 }, label),
      svg("rect", { x: low, width: Math.max(1, high - low), y: top + 26, height: 4, rx: 2 }),
      svg("circle", { cx: x(effect.estimate), cy: top + 28, r: 4.5 }));
  };
  const tick = ([value, anchor]) => svg("text", { x: x(value), y: bottom + 15, "text-anchor": anchor }, value ? format(value) : "the control");
  return svg("svg", { width, height: bottom + 20 },
    svg("line", { x1: 0, x2: width, y1: bottom, y2: bottom }),
    rows.map(bar), [[-reach, "start"], [0, "middle"], [reach, "end"]].map(tick));
}
