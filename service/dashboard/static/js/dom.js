// Building elements. Strings only ever become text nodes or attribute values, so nobody's text can become markup.

/** h("a.button", { href, onclick }, "text", child). The attributes may be left out; so may any child be null or false. */
export function h(selector, ...content) {
  return build((name) => document.createElement(name), selector, content);
}

export function svg(selector, ...content) {
  return build((name) => document.createElementNS("http://www.w3.org/2000/svg", name), selector, content);
}

/** Replaces an element's children. Whichever had the focus keeps it, if its successor has the same id. */
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement.id;
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  return element;
}

/** The items that are there, with a separator between them. */
export function joined(items, separator = " · ") {
  return items.filter(Boolean).flatMap((item, index) => (index ? [separator, item] : [item]));
}

function build(create, selector, content) {
  const [name, ...classes] = selector.split(".");
  const element = create(name);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    // The content security policy forbids the style attribute, but not this.
    else if (key === "style") Object.entries(value).forEach((entry) => element.style.setProperty(...entry));
    else element.setAttribute(key, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  return fill(element, content);
}
