// The entry point: routing, status polling and the connection state.
// A page is `{title, section, element, update}`. `update(status, classes)` is called after each status poll.

import { ApiError, pollResource } from "./api.js";
import { createCameraPage } from "./camera-page.js";
import { createClassPage } from "./class-page.js";
import { invalidateClassCache, loadClasses } from "./classes.js";
import { setAttribute, setText, setVisible } from "./dom.js";
import { createEventsPage } from "./events-page.js";
import { formatCount, formatError } from "./format.js";
import { createGalleryPage } from "./gallery-page.js";
import { createLivePage } from "./live-page.js";
import { addPollTask, requestRefresh, runPollLoop } from "./polling.js";
import { createSignInPage } from "./sign-in-page.js";
import { createUnknownsPage } from "./unknowns-page.js";
import { refreshViewers } from "./viewer.js";

const STATUS_INTERVAL_MS = 1500;
const PREVIEW_INTERVAL_MS = { normal: 250, overloaded: 600 };
const PAGE_FACTORIES = new Map([
  ["camera", createCameraPage],
  ["gallery", createGalleryPage],
  ["class", createClassPage],
  ["unknowns", createUnknownsPage],
  ["events", createEventsPage],
]);

const pageContainer = document.querySelector("main");
const errorBanner = document.querySelector("#error-banner");
const statusSummary = document.querySelector("#status-summary");
const unknownsBadge = document.querySelector("#unknowns-count");
let currentPage;
let connectionState = "connecting";
let previousDropCount = Infinity;

function openPage(page) {
  currentPage = page;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  pageContainer.replaceChildren(page.element);
  document.title = `${page.title} · fewsight`;
  for (const link of document.querySelectorAll("nav a")) {
    setAttribute(link, "aria-current", link.hash === `#/${page.section}` && "page");
  }
  scrollTo(0, 0);
  (pageContainer.querySelector("[autofocus]") ?? pageContainer.querySelector("h1")).focus({ preventScroll: true });
  requestRefresh();
}

function handleRoute() {
  if (connectionState === "signed-out") return;
  const [, routeName, encodedParameter = ""] = location.hash.split("/");
  // Unlike decodeURIComponent, URLSearchParams does not throw on a malformed escape.
  const parameter = new URLSearchParams(`name=${encodedParameter}`).get("name");
  const createPage = PAGE_FACTORIES.get(routeName) ?? createLivePage;
  openPage(createPage(parameter));
}

function setConnectionState(state, errorMessage = "") {
  connectionState = state;
  setAttribute(document.body, "data-connection", state);
  setText(errorBanner, errorMessage);
  setVisible(errorBanner, errorMessage);
}

function handlePollError(error) {
  if (!(error instanceof ApiError)) return reportError(error);
  invalidateClassCache();
  if (error.status !== 401) return setConnectionState("disconnected", `${formatError(error.message)} Retrying…`);
  setConnectionState("signed-out");
  openPage(
    createSignInPage(() => {
      setConnectionState("connecting");
      handleRoute();
    }),
  );
}

async function refreshStatus() {
  if (connectionState === "signed-out") return;
  const status = await pollResource("status");
  const classes = await loadClasses(status);
  setText(statusSummary, formatStatusSummary(status));
  updatePollInterval(status);
  setText(unknownsBadge, String(status.unknown_groups));
  setVisible(unknownsBadge, status.unknown_groups);
  await currentPage.update(status, classes);
  setConnectionState("connected");
}

function formatStatusSummary({ cameras, classes: classCount }) {
  const onlineCount = cameras.filter((camera) => camera.status === "online").length;
  const cameraText = cameras.length ? `${onlineCount} of ${formatCount(cameras.length, "camera")} online` : "No camera";
  return `${cameraText} · ${formatCount(classCount, "class", "classes")}`;
}

/** Poll previews less often while the daemon drops frames: encoding them takes CPU time from recognition. */
function updatePollInterval({ cameras }) {
  const dropCount = cameras.reduce((sum, camera) => sum + camera.dropped, 0);
  previewTask.intervalMs = dropCount > previousDropCount ? PREVIEW_INTERVAL_MS.overloaded : PREVIEW_INTERVAL_MS.normal;
  previousDropCount = dropCount;
}

// By default, the browser navigates to a file that is dropped outside a drop target.
for (const eventType of ["dragover", "drop"]) addEventListener(eventType, (event) => event.preventDefault());
addEventListener("hashchange", handleRoute);
addPollTask(() => refreshStatus().catch(handlePollError), STATUS_INTERVAL_MS);
const previewTask = addPollTask(
  () => connectionState === "connected" && refreshViewers().catch(handlePollError),
  PREVIEW_INTERVAL_MS.normal,
);
handleRoute();
runPollLoop();
