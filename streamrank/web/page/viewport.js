// Keeps the keyboard focus and the scroll position while updates remove, hide and restore elements.
"use strict";

/** Returns a key that identifies a control across renders, or null. */
const getFocusKey = (element) => element?.dataset.focusKey ?? (element?.id || null);

/** Returns the visible control with `key`, or null. */
function findControl(key) {
  const isMatch = (element) => getFocusKey(element) === key && element.checkVisibility();
  return key === null ? null : ([...document.querySelectorAll("[data-focus-key], [id]")].find(isMatch) ?? null);
}

class ViewportKeeper {
  /** `panels` keep their greatest height until `releaseHeights`, so that no update shortens the document. */
  constructor(panels) {
    this.panels = panels;
    this.focused = null; // the last focused control: its key, and its position in a list
    this.viewportWidth = innerWidth;
    document.addEventListener("focusin", () => this.recordFocus());
    document.addEventListener("pointerdown", () => (this.focused = null));
    document.addEventListener("toggle", () => this.releaseHeights(), true);
    addEventListener("resize", () => {
      if (this.viewportWidth !== innerWidth) this.releaseHeights();
      this.viewportWidth = innerWidth;
    });
  }

  recordFocus() {
    const element = document.activeElement;
    const list = element.closest("#rows, #movers");
    const index = list ? [...list.querySelectorAll(element.tagName)].indexOf(element) : -1;
    this.focused = { key: getFocusKey(element), tag: element.tagName, list, index };
  }

  /** Call after a render. If it removed the focused control, focuses its replacement or its successor in a list. */
  restoreFocus() {
    const element = document.activeElement;
    if (element !== document.body && element.checkVisibility()) return this.recordFocus();
    if (!this.focused) return;
    const { key, tag, list, index } = this.focused;
    const controls = [...(list?.querySelectorAll(tag) ?? [])];
    (findControl(key) ?? controls[index] ?? controls.at(-1))?.focus({ preventScroll: true });
  }

  holdHeights() {
    for (const panel of this.panels) panel.style.minHeight = `${panel.getBoundingClientRect().height}px`;
  }

  releaseHeights() {
    for (const panel of this.panels) panel.style.minHeight = "";
  }
}
