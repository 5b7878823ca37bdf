// Maps the service's status to the page's state label and messages. Ages use the service's clock.
"use strict";

const IDLE_THRESHOLD_SECONDS = 10; // time since the last snapshot
const LAG_WINDOW_SECONDS = 4;

function formatRejections({ rejected_by_reason }) {
  const counts = Object.entries(rejected_by_reason).filter(([, count]) => count > 0);
  return counts.sort((a, b) => b[1] - a[1]).map(([reason, count]) => `${reason} (${formatInteger(count)})`).join(", ");
}

/** Returns [state, label, notice]. `readings` has one entry per second, oldest first. */
function describeStatus(status, readings) {
  const { state, time, last_snapshot_time, lag, lag_unit } = status;
  if (status.stopping) return ["stopping", "Stopping", "The service is shutting down."];
  if (!status.broker_reachable) return ["stale", "Stale", "The service cannot reach Kafka, so no new events are counted."];
  if (status.memory_paused) return ["stale", "Stale", "The service is at its memory limit, so no new events are counted."];
  if (state === "starting") return ["starting", "Starting", "The service is starting, or restoring its counts."];
  if (state === "standby") {
    return ["standby", "Standby", "This instance is a standby: it publishes nothing until it takes over. Open the leader's page."];
  }
  const recent = readings.slice(-IDLE_THRESHOLD_SECONDS);
  const allRecentRejected = recent.some((reading) => reading.rejection_rate > 0) && !recent.some((reading) => reading.throughput > 0);
  if (allRecentRejected || (status.rejected > 0 && status.events === 0)) {
    const notice = `The latest events were all rejected. Rejections by reason: ${formatRejections(status)}.`;
    return ["rejecting", "Rejecting events", `${notice} The service's log and its dead letters have the details.`];
  }
  const lagWindow = readings.slice(-LAG_WINDOW_SECONDS);
  const hasBacklog = lag > 0 && lagWindow.length === LAG_WINDOW_SECONDS && lagWindow.every((reading) => reading.lag > 0);
  // A reading covers the second before it, so one just after a snapshot may count published events.
  const hasUnpublishedEvents = readings.some(
    (reading) => reading.throughput > 0 && reading.time > (last_snapshot_time ?? Infinity) + LAG_WINDOW_SECONDS && reading.time < time - LAG_WINDOW_SECONDS,
  );
  const age = time - (last_snapshot_time ?? 0);
  const unread = `${formatInteger(lag)} ${lag_unit} are unread`;
  if (age > IDLE_THRESHOLD_SECONDS && (hasBacklog || hasUnpublishedEvents)) {
    const cause = hasBacklog ? unread : "events have been counted";
    const since = last_snapshot_time ? `for ${formatDuration(age)}` : "yet";
    return ["stale", "Stale", `This ranking is stale: ${cause}, and nothing has been published ${since}.`];
  }
  if (status.catching_up) return ["catching-up", "Catching up", `This ranking is behind its input: at least ${unread}.`];
  if (age > IDLE_THRESHOLD_SECONDS) return ["idle", last_snapshot_time ? "No new events" : "Waiting"];
  return ["live", "Live"];
}

/** Explains why the leader has no snapshot of `board`. Reports it as absent only if no input is pending. */
function describeMissingBoard(status, board) {
  if (status.unpublished_boards > 0 || status.lag > 0 || !status.broker_reachable) {
    return `Board “${board}” has not been published yet.`;
  }
  if (status.boards > 0) return `There is no board “${board}”.`;
  if (status.rejected > 0) return `No valid events yet: ${formatCount(status.rejected, "event")} rejected.`;
  return "Waiting for the first events.";
}
