// Keeps the part of a page that is marked "live" up to date. It changes only what differs, so that focus, selection,
// scrolling and open sections all stay as they are.
const EVERY_MS = 2000;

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

async function refresh() {
  if (!document.getElementById("live")) return;
  if (!document.hidden) {
    const response = await fetch(location.href).catch(() => null);
    if (response?.status === 401) return location.reload();
    const text = response?.ok ? await response.text().catch(() => null) : null;
    document.getElementById("stale").hidden = text !== null;
    if (text) update(document.querySelector("main"), new DOMParser().parseFromString(text, "text/html").querySelector("main"));
  }
  setTimeout(refresh, EVERY_MS);
}

setTimeout(refresh, EVERY_MS);
