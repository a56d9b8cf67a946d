// The Previous and Next buttons under a long list.

import { refresh } from "./api.js";
import { byId, element, update } from "./dom.js";
import { count } from "./units.js";

const LIMIT = 10;

export class Pager {
  offset = 0;

  constructor(id, noun) {
    this.place = byId(id);
    this.summary = element("span", { class: "quiet" });
    this.buttons = [["Previous", -LIMIT], ["Next", LIMIT]].map(([label, step]) => {
      const made = element("button", { "aria-label": `${label} page of ${noun}` }, label);
      made.addEventListener("click", () => this.go(Math.max(this.offset + step, 0)));
      return made;
    });
  }

  get query() {
    return { offset: this.offset, limit: LIMIT };
  }

  go(offset) {
    this.offset = offset;
    refresh();
  }

  show(total) {
    // The list has shrunk, and this page is gone.
    if (this.offset && this.offset >= total) this.go(Math.max(Math.ceil(total / LIMIT) - 1, 0) * LIMIT);
    const end = Math.min(this.offset + LIMIT, total);
    this.summary.textContent = `${count(this.offset + 1)}–${count(end)} of ${count(total)}`;
    this.buttons[0].disabled = !this.offset;
    this.buttons[1].disabled = end === total;
    update(this.place, total > LIMIT ? [this.summary, ...this.buttons] : []);
  }
}
