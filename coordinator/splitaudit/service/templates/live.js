// Keeps a page up to date by changing only what differs, so that focus and open sections stay as they are.

const PAUSE = 2000;

// A control is kept only for one that does the same, so that a key meant for one never presses another.
function kindOf(node) {
  const naming = ["id", "name", "action", "href"].map(name => node.getAttribute?.(name));
  return [node.nodeName, ...naming].join(" ");
}

function patchAttributes(shown, fresh) {
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || shown.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
    else shown.removeAttribute(name);
  }
}

function patch(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  patchAttributes(shown, fresh);
  const unused = [...shown.childNodes];
  const children = [...fresh.childNodes].map(child => {
    const place = unused.findIndex(node => kindOf(node) === kindOf(child));
    if (place < 0) return child;
    patch(unused[place], child);
    return unused.splice(place, 1)[0];
  });
  unused.forEach(node => node.remove());
  // Moving an element takes the focus from it, so the others are moved around the one that has it.
  children.forEach((child, place) => {
    const hasFocus = child.contains(document.activeElement);
    while (hasFocus && shown.childNodes[place] !== child) shown.append(shown.childNodes[place]);
    if (shown.childNodes[place] !== child) shown.insertBefore(child, shown.childNodes[place] ?? null);
  });
}

async function update() {
  const reply = await fetch(location.href).catch(() => null);
  if (reply?.ok) {
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    patch(document.querySelector("main"), fresh.querySelector("main"));
    if (!fresh.querySelector("script")) return;
  }
  setTimeout(update, PAUSE);
}

setTimeout(update, PAUSE);
