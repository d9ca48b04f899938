// What has happened: the timeline of events, and the audit log of changes.

const EVENT_TONES = {
  down: "bad", ejected: "bad", slo_failing: "bad", reload_failed: "bad",
  slowed: "warn", arm_stopped: "warn",
  up: "good", usual_speed: "good", slo_recovered: "good", arm_resumed: "good",
};

function eventList(filter) {
  const item = ({ number, at, kind, backend, text }) => {
    const isLinked = known(backend) && !filter.backend && text.startsWith(backend);
    return html("li", { class: EVENT_TONES[kind] ?? "idle", "data-key": number },
      html("time", {}, clock(at)), html("span", {}, isLinked ? [backendLink(backend), text.slice(backend.length)] : text));
  };
  return using(withQuery("events", filter), ({ events }) =>
    events.length ? html("ol", { class: "timeline" }, events.map(item)) : empty("Nothing, since the gateway started."));
}

const eventsView = () => [heading("Events", small("the last 1,000 since this gateway started")), card("events", null, null, eventList({}))];

function auditView({ query }) {
  const result = ({ status }) => (known(status) ? pill(status < 300 ? "good" : "bad", status < 300 ? "done" : `failed, ${status}`) : NONE);
  const setting = ([name, value]) => `${name} = ${JSON.stringify(value)}`;
  const entries = ({ entries: all, next }) => [
    all.length ? table("stacks", [
      ["When", (it) => clock(it.at), "text nowrap"],
      ["Change", (it) => [code(it.action), small(...Object.entries(it.detail ?? {}).filter(([, value]) => known(value)).map(setting))], "text wide"],
      ["By", (it) => it.by, "text"],
      ["Result", result],
    ], all, (it) => it.seq) : empty("Nothing has been changed through the admin API or by a reload."),
    known(next) && toolbar(link(withQuery("audit", { before: next }), "Older changes")),
  ];
  return [heading("Audit log", small("every change, the newest first")), card("audit", null, null, using(withQuery("audit", { before: query.before }), entries))];
}
