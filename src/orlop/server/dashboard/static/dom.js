// Pages are functions from data to a tree of `h` calls. `patch` then changes only what differs, so focus,
// selection and scrolling survive each update. Strings become text nodes and are never parsed as HTML.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap();
let painter = () => {};
let due = false;

/** `h("a.button", {href}, "text")`. Besides attributes, props are `key`, `style`, `on…` and `after`. */
export function h(selector, ...children) {
  const first = children[0];
  const props = first && first.constructor === Object && !first.tag ? children.shift() : {};
  const [tag, ...classes] = selector.split(".");
  const names = [...classes, props.class].filter(Boolean).join(" ");
  return {
    tag: tag || "div",
    props: names ? { ...props, class: names } : props,
    children: flatten(children),
  };
}

function flatten(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child.tag ? child : String(child)));
}

export function mount(root, view) {
  painter = () => {
    const later = [];
    patch(root, flatten([view()]), later);
    for (const run of later) run();
  };
  redraw();
}

export function redraw() {
  if (due) return;
  due = true;
  requestAnimationFrame(() => {
    due = false;
    painter();
  });
}

function kindOf(wanted) {
  return wanted.tag ? `${wanted.tag} ${wanted.props.key ?? wanted.props.class?.split(" ")[0] ?? ""}` : "";
}

function patch(parent, children, later) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    const kind = kindOf(drawn.get(node));
    if (spare.has(kind)) spare.get(kind).push(node);
    else spare.set(kind, [node]);
  }
  const nodes = children.map((child) => spare.get(kindOf(child))?.shift() ?? create(parent, child));
  for (const unused of spare.values()) for (const node of unused) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, children[index], later);
  });
}

function create(parent, wanted) {
  if (!wanted.tag) return document.createTextNode("");
  const isSvg = wanted.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, wanted.tag) : document.createElement(wanted.tag);
}

function update(node, wanted, later) {
  const earlier = drawn.get(node);
  if (earlier === wanted) return;
  drawn.set(node, wanted);
  if (!wanted.tag) {
    node.data = wanted;
    return;
  }
  patch(node, wanted.children, later);
  const before = earlier?.props ?? {};
  for (const name in { ...before, ...wanted.props }) {
    if (before[name] !== wanted.props[name]) setProp(node, name, wanted.props[name], before[name]);
  }
  if (wanted.tag === "select") node.value = wanted.props.value; // Its options may have come only now.
  if (wanted.props.after) later.push(() => wanted.props.after(node, !earlier));
}

function setProp(node, name, value, before) {
  if (name === "key" || name === "after") return;
  if (name === "style") {
    for (const rule in { ...before, ...value }) node.style.setProperty(rule, value?.[rule] ?? "");
  } else if (name.startsWith("on") || name === "checked" || name === "value") {
    if (node[name] !== value) node[name] = value ?? null;
  } else if (value === false || value == null) {
    node.removeAttribute(name);
  } else {
    node.setAttribute(name, value === true ? "" : value);
  }
}
