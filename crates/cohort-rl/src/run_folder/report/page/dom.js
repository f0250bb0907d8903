// Builds elements. Text from users and models only ever becomes text nodes.

const find = (selector) => document.querySelector(selector);

/** Children may be nested in arrays. Those that are false or absent are left out. */
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  fill(node, children);
  return node;
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child));
}

const note = (...children) => element("p", "note faint", children);

function table(className, headings, rows) {
  const head = element(
    "thead",
    "",
    element(
      "tr",
      "",
      headings.map((heading) => element("th", "", heading)),
    ),
  );
  return element("div", "scroller", element("table", className, head, element("tbody", "", rows)));
}

const tableRow = (cells, className = "") =>
  element(
    "tr",
    className,
    cells.map((cell) => element("td", "", cell)),
  );

function swatch(colour) {
  const node = element("span", "swatch");
  node.style.background = colour;
  return node;
}

const openDisclosures = new Map();

/** Stays open or shut when the page is drawn again. `content` is called when it first opens. */
function disclosure(title, content, isOpenAtFirst = false) {
  const details = element("details", "", element("summary", "", title));
  const complete = () => details.open && details.children.length === 1 && details.append(content());
  details.open = openDisclosures.get(title) ?? isOpenAtFirst;
  details.ontoggle = () => {
    openDisclosures.set(title, details.open);
    complete();
  };
  complete();
  return details;
}

/** Gives a menu its options, each `{ value, label }`, and returns the one that is chosen. */
function offer(menu, options) {
  const chosen = options.find((option) => String(option.value) === menu.value) ?? options[0];
  menu.replaceChildren(
    ...options.map((option) => new Option(option.label, option.value, false, option === chosen)),
  );
  menu.hidden = options.length < 2;
  return chosen;
}

const LIST_STEP = 5;
const listLengths = new Map();

/** The first few `items`, and a button for more. The list keeps its length when the page is drawn again. */
function growingList(name, items, itemView) {
  const length = () => listLengths.get(name) ?? LIST_STEP;
  const list = element("div", "list", items.slice(0, length()).map(itemView));
  const more = element("button", "more", "Show more");
  more.hidden = items.length <= length();
  more.onclick = () => {
    listLengths.set(name, length() + 4 * LIST_STEP);
    list.append(...items.slice(list.children.length, length()).map(itemView));
    more.hidden = items.length <= length();
  };
  return [list, more];
}

/** Finds the words in a search field literally, in any case. Null while the field is empty. */
function searchPattern(field) {
  const words = field.value.trim();
  return words ? new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "i") : null;
}

function highlighted(text, pattern) {
  return pattern
    ? text.split(pattern).map((part, index) => (index % 2 ? element("mark", "", part) : part))
    : text;
}
