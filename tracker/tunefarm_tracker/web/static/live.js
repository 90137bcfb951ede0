// Keeps a page up to date, and more often if a part of it is marked "live". It changes only what differs, so that focus,
// selection, scrolling and open sections all stay as they are.
const LIVE_MS = 2000, OTHER_MS = 5000;
// A tracker that hangs keeps its connections open, so only silence tells of it.
const WARN_MS = 5000, GIVE_UP_MS = 30000;
const NO_ANSWER = "The tracker does not answer.";
let updated = new Date(), timer = 0, asking = false;

function update(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) {
    if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || old.getAttribute(name) === value) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const olds = [...old.childNodes], freshes = [...fresh.childNodes];
  freshes.forEach((node, place) => (olds[place] ? update(olds[place], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

function warn(cause) {
  const notice = document.getElementById("stale");
  const text = cause && `${cause} This page is as it was at ${updated.toLocaleTimeString()}.`;
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !cause;
}

async function fetchPage() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(GIVE_UP_MS) });
  if (response.status === 401) return location.reload();
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.status >= 500 || !fresh.querySelector("main")) {
    const cause = fresh.getElementById("cause")?.textContent ?? NO_ANSWER;
    return warn(cause === document.getElementById("cause")?.textContent ? "" : cause);
  }
  update(document.querySelector("main"), fresh.querySelector("main"));
  updated = new Date();
  warn("");
}

function refreshLater() {
  timer = setTimeout(refresh, document.getElementById("live") ? LIVE_MS : OTHER_MS);
}

async function refresh() {
  if (asking) return;
  clearTimeout(timer);
  if (!document.hidden) {
    asking = true;
    const silence = setTimeout(warn, WARN_MS, NO_ANSWER);
    await fetchPage().catch(() => warn(NO_ANSWER));
    clearTimeout(silence);
    asking = false;
  }
  refreshLater();
}

if (document.querySelector("header nav, #live")) {
  refreshLater();
  document.addEventListener("visibilitychange", refresh);
}
