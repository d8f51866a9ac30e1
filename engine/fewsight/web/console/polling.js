// The polling scheduler. It runs one task at a time, and pauses while the tab is hidden.

// A task waits this multiple of its own duration before its next run, so polling backs off on a loaded host.
const BACKOFF_FACTOR = 3;
const MAX_BACKOFF_MS = 3000;

const tasks = [];
let interruptSleep = () => {};

/** `callback` must not throw. The caller may change `intervalMs` on the returned task. */
export function addPollTask(callback, intervalMs) {
  tasks.push({ callback, intervalMs, nextRunTime: 0 });
  return tasks.at(-1);
}

/** Schedule every task to run as soon as the current one finishes. */
export function requestRefresh() {
  for (const task of tasks) task.nextRunTime = 0;
  interruptSleep();
}

export async function runPollLoop() {
  document.addEventListener("visibilitychange", requestRefresh);
  for (;;) {
    const task = tasks.reduce((earliest, other) => (other.nextRunTime < earliest.nextRunTime ? other : earliest));
    const startTime = performance.now();
    if (document.hidden || task.nextRunTime > startTime) {
      await sleep(document.hidden ? null : task.nextRunTime - startTime);
      continue;
    }
    task.nextRunTime = Infinity;
    await task.callback();
    const elapsedMs = performance.now() - startTime;
    const delayMs = Math.max(task.intervalMs - elapsedMs, Math.min(BACKOFF_FACTOR * elapsedMs, MAX_BACKOFF_MS));
    // `nextRunTime` is 0 if `requestRefresh` was called during the callback.
    task.nextRunTime = Math.min(task.nextRunTime, startTime + elapsedMs + delayMs);
  }
}

/** Resolve after `durationMs` or on `interruptSleep`. A null duration waits for the interrupt alone. */
function sleep(durationMs) {
  return new Promise((resolve) => {
    interruptSleep = resolve;
    if (durationMs !== null) setTimeout(resolve, Math.ceil(durationMs));
  });
}
