// The latest requests, each with the reason for its route.

const FEW_REQUESTS = 10;
const REASONS = {
  lowest_cost: "Lowest cost",
  home: "Has its cache",
  tie: "Least load in a tie",
  recheck: "Speed recheck",
  leftover: "Late; took spare room",
  policy: "By policy",
};

function outcomePill({ outcome, verdict, error_code }) {
  if (outcome === "ok") return verdict === "missed" ? pill("bad", "missed") : pill("good", verdict === "met" ? "met" : "ok");
  return [pill(verdict === "missed" ? "bad" : "idle", outcome.replace("_", " ")), small(error_code)];
}

function routeDetail(request) {
  const cost = (field) => (it) => it[field]?.toFixed(3) ?? NONE;
  const facts = [`model ${request.model ?? NONE}`, `queued ${time(request.queued_ms)}`, plural(request.attempts, "attempt")];
  return html("div", {},
    html("p", {}, code(request.id), " ", toned("quiet", facts.join(" \u00b7 "))),
    html("p", {}, request.why ?? "It ended before any backend was considered."),
    request.candidates.length > 0 && table(null, [
      ["Candidate", (it) => (it.backend === request.backend ? html("b", {}, it.backend) : it.backend), "text"],
      ["Predicted TTFT", (it) => time(it.predicted_ttft_ms)],
      ["Cached tokens", (it) => count(it.overlap_tokens)],
      ["Own risk", cost("risk")],
      ["Harm to others", cost("harm")],
      ["Price", cost("price")],
      ["Cost, in misses", cost("cost")],
    ], request.candidates));
}

// `view.held` is the list as it was when one of its requests was opened.
function requestsView({ requests }, { view, onChange }) {
  const all = view.held ?? requests;
  if (!all.length) return empty("No request has ended since the gateway started.");
  const changeView = (changes) => () => {
    Object.assign(view, changes);
    onChange();
  };
  const opener = (request) => {
    const isOpen = request === view.open;
    const click = changeView(isOpen ? { open: null, held: null } : { open: request, held: all });
    return html("button", { class: "link", click, "aria-expanded": isOpen, "data-key": request.id }, `${clock(request.arrived_at)} ${isOpen ? "\u25be" : "\u25b8"}`);
  };
  const tokens = (it) => [`${count(it.prompt_tokens)} / ${count(it.output_tokens)}`, small(known(it.cached_tokens) && `${count(it.cached_tokens)} cached`)];
  const more = { class: "more", click: changeView({ showsAll: !view.showsAll }), "data-key": "more" };
  return [
    table("stacks", [
      ["Arrived", opener, "text"],
      ["Tenant", (it) => it.tenant ?? NONE, "text"],
      ["Backend", (it) => [it.backend ?? NONE, small(it.arm && `arm ${it.arm}`)], "text"],
      ["Why there", (it) => html("span", { title: it.why }, REASONS[it.reason] ?? (it.why ? "No room in time" : NONE)), "text"],
      ["Tokens in / out", tokens],
      ["TTFT", (it) => time(it.ttft_ms)],
      ["TPOT", (it) => time(it.tpot_ms)],
      ["Outcome", outcomePill],
    ], view.showsAll ? all : all.slice(0, FEW_REQUESTS), (it) => it === view.open && routeDetail(it)),
    all.length > FEW_REQUESTS && html("button", more, view.showsAll ? "Show fewer" : `Show all ${all.length}`),
  ];
}
