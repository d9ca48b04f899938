// Stops, resumes, ramps and promotes an experiment's arms, and rolls them back.

const RAMP_PAUSES = { "1m": "1 minute", "10m": "10 minutes", "1h": "1 hour", "24h": "24 hours" };

function rampFields() {
  const steps = html("input", { name: "steps", value: "25, 50, 100", required: true, pattern: " *[0-9.]+( *, *[0-9.]+)* *" });
  return [field("Its share in percent, or several steps", steps), field("Time at each step", choice("every", RAMP_PAUSES, "10m"))];
}

function armActions({ name, winner, headline, rollout }, arm, isStopped) {
  const order = (verb, body) => api(path`experiments/${name}/arms/${arm.name}/${verb}`, "POST", body);
  if (arm.control) return null;
  if (isStopped) {
    return action("Resume", { title: `Resume ${arm.name}?`, text: "It gets its users again. That starts a new epoch.", verb: "Resume", run: () => order("resume") });
  }
  const ramp = ({ steps, every }) => {
    const shares = steps.split(",").map((it) => Number(it) / 100);
    return order("ramp", shares.length > 1 ? { steps: shares, every } : { share: shares[0] });
  };
  const caution = winner !== arm.name && html("b", { class: "bad" }, " It has not won.");
  const isPromoted = rollout?.state === "promoted" && rollout.arm === arm.name;
  return toolbar(
    action("Stop", { title: `Stop ${arm.name}?`, text: "The control gets its users, until you resume it.", verb: "Stop", isHarmful: true, run: () => order("stop") }),
    !isPromoted && [
      action("Ramp", { title: `Ramp ${arm.name}?`, text: "It gets this share of the experiment's traffic.", verb: "Ramp", fields: rampFields, run: ramp }),
      action("Promote", { title: `Promote ${arm.name}?`, text: [`It gets all of the experiment's traffic. ${headline}`, caution], verb: "Promote", isHarmful: Boolean(caution), run: () => order("promote") }),
    ]);
}

function armControls(report) {
  const stopOf = (arm) => report.stopped.find((it) => it.arm === arm.name);
  const state = (arm) => {
    const stop = stopOf(arm);
    if (stop) return [pill("bad", "stopped"), small(`at ${clock(stop.at)}: ${stop.reason}`)];
    return toned("quiet", arm.control ? "the control" : arm.shadow ? "a shadow" : "a candidate");
  };
  return table("stacks arms", [
    ["Arm", (it) => html("b", {}, it.name), "text"],
    ["Role", state, "text wide"],
    // After a promotion or a rollback, the epoch's shares are no longer those in force.
    (!report.rollout || report.rollout.state === "ramping") && ["Share", (it) => percent(it.share)],
    mayChange() && ["", (it) => armActions(report, it, Boolean(stopOf(it))), "wide"],
  ], report.arms);
}

function rolloutNote({ name, rollout }) {
  if (!rollout) return null;
  const { state, arm, share, next_share: next, next_at: at } = rollout;
  const text = { ramping: `${arm} is ramping, and has ${percent(share)} of the traffic.`, promoted: `${arm} is promoted, and has all of the traffic.` }[state];
  const rollBack = { title: `Roll back ${name}?`, text: "The control gets all of the traffic.", verb: "Roll back", isHarmful: true, run: () => api(path`experiments/${name}/rollback`, "POST") };
  const restore = { title: `Restore the shares of ${name}?`, text: "Each arm gets the share that the config gives it.", verb: "Restore", run: () => api(path`experiments/${name}/rollout`, "DELETE") };
  return {
    tone: "accent",
    key: "rollout",
    text: text ?? "It is rolled back, and the control has all of the traffic.",
    evidence: known(next) && `It goes to ${percent(next)}${known(at) ? ` at ${clock(at)}` : ""}.`,
    action: toolbar(text && action("Roll back", rollBack), action("Restore the config's shares", restore)),
  };
}
