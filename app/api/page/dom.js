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

export const note = (text) => (text ? element("small", {}, text) : null);

export function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}

// What is unchanged stays in place, so that a refresh takes no focus, selection or click away.
// A child with a `data-key` is matched by it, so a row never turns into another job's row.
export function update(parent, children) {
  const keyed = (nodes) => new Map([...nodes].map((node, place) => [node.dataset.key ?? place, node]));
  const olds = keyed(parent.children);
  const nodes = [...keyed(children)].map(([key, fresh]) => {
    const old = olds.get(key);
    if (old?.tagName !== "TR") return old?.isEqualNode(fresh) ? old : fresh;
    update(old, [...fresh.children]);
    return old;
  });
  const focused = document.activeElement;
  for (const old of olds.values()) if (!nodes.includes(old)) old.remove();
  for (const [place, node] of nodes.entries()) {
    if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
  }
  // Moving a row takes the focus from its button.
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

// Each row is a key and a list of cells. A cell is a child or a list of them.
export function fillTable(id, rows) {
  const headings = [...byId(id).parentElement.tHead.rows[0].cells];
  const cell = (content, column) => {
    const made = element("td", { class: headings[column].className }, ...[content].flat());
    const label = headings[column].textContent.trim();
    if (column && label) made.dataset.label = label;
    return made;
  };
  update(byId(id), rows.map(([key, cells]) => element("tr", { "data-key": key }, ...cells.map(cell))));
}

// Each part is a share of the whole, and its colour.
export function bar(...parts) {
  const filled = parts.map(([share, colour]) => {
    const part = element("div", { class: colour });
    part.style.width = `${Math.min(100 * share || 0, 100)}%`;
    return part;
  });
  return element("div", { class: "track" }, ...filled);
}

// `name` is what a screen reader says, and `data` becomes the button's dataset.
export function button(label, name, data) {
  const made = element("button", { "aria-label": name }, label);
  Object.assign(made.dataset, data);
  return made;
}

// Calls `handle` with the dataset of any button that is clicked and has this field.
export function onClick(field, handle) {
  document.addEventListener("click", ({ target }) => {
    if (field in target.dataset) handle(target.dataset, target);
  });
}
