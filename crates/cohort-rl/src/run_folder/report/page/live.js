// Gets newer data while the page is open. A page from file:// may not fetch files, but it may load its own file into
// a hidden frame. That copy draws nothing, and only hands its data over.

const FRAME_QUERY = "?data-only";
const POLL_MILLISECONDS = 3000;

const ownData = () => find("#data").textContent;
const isDataFrame = () => location.search === FRAME_QUERY && parent !== window;

function handDataOver() {
  // Files have no origin to name, and only another file can frame one.
  parent.postMessage(ownData(), location.protocol === "file:" ? "*" : location.origin);
}

/** Calls `onData` with each newer version of the data, and `onTick` every few seconds. */
function followFile(onData, onTick) {
  // In a notebook the page has no file.
  if (!["file:", "http:", "https:"].includes(location.protocol)) return;
  let latest = ownData();
  let frame = null;
  const look = () => {
    if (frame || document.hidden) return;
    frame = Object.assign(document.createElement("iframe"), {
      hidden: true,
      src: location.href.replace(/[?#].*/, "") + FRAME_QUERY,
    });
    // Its message may arrive after it has loaded. If the file is gone or half written, none does.
    frame.onload = () =>
      setTimeout(() => {
        frame.remove();
        frame = null;
      }, POLL_MILLISECONDS / 3);
    document.body.append(frame);
  };
  addEventListener("message", ({ source, data }) => {
    if (!frame || source !== frame.contentWindow || data === latest) return;
    latest = data;
    onData(JSON.parse(data));
  });
  setInterval(() => {
    if (page.runs.some((run) => run.status.state === "running")) look();
    onTick();
  }, POLL_MILLISECONDS);
  // A run that has ended may have been resumed while the reader was away.
  addEventListener("blur", () => addEventListener("focus", look, { once: true }));
  document.addEventListener("visibilitychange", look);
}
