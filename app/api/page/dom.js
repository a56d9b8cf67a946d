// Building and updating elements. A string only ever becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes, ...children) {
  const drawn = tag === "svg" || tag === "path";
  const made = drawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter((child) => child !== null));
  return made;
}

// What is unchanged stays in place, so that a refresh takes no focus, selection or click away.
export function update(parent, children) {
  for (const [place, fresh] of children.entries()) {
    const old = parent.children[place];
    if (!old) parent.append(fresh);
    else if (old.tagName === "TR") update(old, [...fresh.children]);
    else if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  }
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

export function bar(share, colour) {
  const filled = element("div", { class: colour });
  filled.style.width = `${Math.min(100 * share || 0, 100)}%`;
  return element("div", { class: "track" }, filled);
}
