// An answer is a list of labels, "skip" or, in a review, "leave out". An image that has no answer is
// not saved, so a suggestion becomes a label only when it is accepted.
const $ = id => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const storageKey = `classifiers-labelling-${data.key}`;
let state = {answers: {}, classes: [], multi: data.multi, history: [], current: 0, isSaved: true};

function report(problem) {
  $("problem").textContent = problem;
  $("problem").hidden = !problem;
}

function withStorage(action) {
  try {
    action();
  } catch {
    report("This browser does not keep your work, so save it before you close or reload the page.");
  }
}

const classes = () => [...new Set([...data.classes, ...state.classes])];
const currentItem = () => data.items[state.current];
const answerOf = item => state.answers[item.path];
const inWords = labels => labels.join(", ") || "none of them";

function answer(value, movesOn = true) {
  const {path} = currentItem();
  state.history = [...state.history.slice(-500), {path, before: state.answers[path]}];
  state.answers[path] = value;
  state.isSaved = false;
  if (movesOn) move(1);
}

function move(steps) {
  state.current = Math.min(Math.max(state.current + steps, 0), data.items.length - 1);
}

function choose(name) {
  if (!state.multi) return answer([name]);
  const given = answerOf(currentItem());
  const labels = Array.isArray(given) ? given : currentItem().current ?? [];
  answer(labels.includes(name) ? labels.filter(each => each !== name) : [...labels, name], false);
}

function accept() {
  if (Array.isArray(answerOf(currentItem()))) return move(1);
  const {suggestion} = currentItem();
  if (suggestion && (suggestion.length || state.multi)) answer(suggestion);
  else report("This image has no suggestion. Choose a class, or type one.");
}

function undo() {
  const last = state.history.pop();
  if (!last) return;
  state.answers[last.path] = last.before;
  state.current = data.items.findIndex(item => item.path === last.path);
  state.isSaved = false;
}

function chooseTyped() {
  const typed = $("name").value.trim().normalize();
  const sameLetters = name => name.toLowerCase() === typed.toLowerCase();
  const known = classes().find(name => name === typed) ?? classes().find(sameLetters);
  if (!typed) return;
  if (!known && data.review) return report(`The dataset has no class "${typed}".`);
  if (!known) state.classes.push(typed);
  choose(known ?? typed);
  $("name").value = "";
  $("name").blur();
}

// As in all our tables, text that a spreadsheet would run as a formula gets an apostrophe in front.
function cell(text) {
  const isFormula = /^'*[=+\-@\t\r]/.test(text) && !/^[+-]?\d+(\.\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function rowOf(item) {
  const given = answerOf(item);
  if (data.review) {
    if (given === "leave out") return [item.path, ""];
    const isChanged = given !== "skip" && `${[...given].sort()}` !== `${[...item.current].sort()}`;
    return isChanged ? [item.path, given.join(";") || ";"] : null;
  }
  // Several labels are written as a list, so that "none of them" differs from a skipped image.
  const label = given === "skip" ? "" : state.multi ? JSON.stringify(given) : given[0];
  return [item.path, label, (item.suggestion ?? []).join(";")];
}

function save() {
  const rows = data.items.filter(answerOf).map(rowOf).filter(Boolean);
  const header = data.review ? "path,label" : "path,label,suggestion";
  const text = [header, ...rows.map(row => row.map(cell).join(",")), ""].join("\r\n");
  make("a", {href: URL.createObjectURL(new Blob([text], {type: "text/csv"})), download: data.file}).click();
  state.isSaved = true;
}

function setMulti() {
  const needsIt = Object.values(state.answers).some(given => Array.isArray(given) && given.length !== 1);
  state.multi = $("multi").checked || needsIt;
  if (!$("multi").checked && needsIt) report("Some images have several labels, or none. Change those first.");
  if (!state.multi) state.history = [];  // undoing could bring several labels back
  $("multi").blur();
}

const columns = () => getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
const actions = {
  Enter: accept,
  s: () => answer("skip"),
  x: () => data.review && answer("leave out"),
  0: () => state.multi && answer([]),
  u: undo,
  n: () => $("name").focus(),
  z: () => ($("zoom").open ? $("zoom").close() : $("zoom").showModal()),
  ArrowLeft: () => move(-1),
  ArrowRight: () => move(1),
  ArrowUp: () => move(-columns()),
  ArrowDown: () => move(columns()),
};

function act(action) {
  report("");
  action();
  withStorage(() => localStorage.setItem(storageKey, JSON.stringify(state)));
  draw();
}

const figures = data.items.map((item, index) => {
  const figure = make("figure", {title: item.path, onclick: () => act(() => (state.current = index))});
  figure.append(make("img", {src: item.image, alt: "It cannot be shown."}), make("b"));
  if (item.current) figure.append(make("span", {textContent: `labelled ${inWords(item.current)}`}));
  figure.append(make("span", {className: "note", textContent: item.path.split("/").pop()}));
  return $("grid").appendChild(figure);
});

function draw() {
  data.items.forEach((item, index) => {
    const given = answerOf(item), hasLabels = Array.isArray(given);
    const other = {"skip": data.review ? "kept" : "skipped", "leave out": "left out"}[given];
    const open = item.suggestion ? `${inWords(item.suggestion)}?` : "no suggestion";
    figures[index].querySelector("b").textContent = hasLabels ? inWords(given) : other ?? open;
    figures[index].className = hasLabels ? "answered" : given ? "skipped" : "";
  });
  figures[state.current].classList.add("current");
  figures[state.current].scrollIntoView({block: "nearest"});
  $("zoom").firstChild.src = currentItem().image;
  $("classes").replaceChildren(...classes().map((name, n) => {
    const button = make("button", {textContent: name, onclick: () => act(() => choose(name))});
    if (n < 9) button.prepend(make("kbd", {textContent: n + 1}));
    return button;
  }));
  $("names").replaceChildren(...classes().map(value => make("option", {value})));
  $("multi").checked = state.multi;
  $("none").hidden = !state.multi;
  const done = data.items.filter(answerOf).length;
  $("progress").textContent = `${done} of ${data.items.length} done${state.isSaved ? "" : ", not yet saved"}`;
}

document.onkeydown = event => {
  if (event.target === $("name")) {
    if (event.key === "Enter" && !event.isComposing) act(chooseTyped);
    if (event.key === "Escape") $("name").blur();
    return;
  }
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const name = /^[1-9]$/.test(key) ? classes()[key - 1] : undefined;
  const isCommand = event.ctrlKey || event.metaKey || event.altKey;
  const action = isCommand ? {z: undo, s: save}[key] : name === undefined ? actions[key] : () => choose(name);
  if (!action || (key === "Enter" && event.target.matches("button:focus-visible"))) return;
  event.preventDefault();
  act(action);
};
for (const button of document.querySelectorAll("[data-key]")) {
  button.onclick = () => { button.blur(); act(actions[button.dataset.key]); };
}
$("save").onclick = () => { $("save").blur(); act(save); };
$("multi").onchange = () => act(setMulti);
$("zoom").onclick = () => $("zoom").close();

function load() {
  withStorage(() => Object.assign(state, JSON.parse(localStorage.getItem(storageKey))));
  draw();
}
window.onstorage = load;  // another tab has the same page open
load();
