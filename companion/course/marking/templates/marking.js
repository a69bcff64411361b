// Saves each field as it is left, in order, keeps the others up to date, and moves between students by keyboard.
"use strict";

const MILLISECONDS_BETWEEN_LOOKS = 3000;
const main = document.querySelector("main");
const { question } = main.dataset;
const sections = [...main.querySelectorAll("section[data-row]")];
const fields = [...main.querySelectorAll("input, textarea")];
// For each field: its text when it was last saved or filled in, and the stored entries that this tab has shown.
const saved = new Map();
const seen = new Map();
// What had been seen of a field that changed under the marker's cursor, who may have been about to type.
const seenBeforeChange = new Map();
// The text that is on its way to the server, and why a field's could not be saved.
const sending = new Map();
const unsaved = new Map();
let notices = [];
let queue = Promise.resolve();

const textOf = (field) => (field.type === "checkbox" ? (field.checked ? "yes" : "no") : field.value.trim());
const isDirty = (field) => saved.has(field) && saved.get(field) !== textOf(field);
const nameOf = (field) => field.closest("section").querySelector("bdi").textContent;

function element(tag, textContent, onclick) {
  return Object.assign(document.createElement(tag), { textContent, onclick });
}

function show(state) {
  for (const section of sections) {
    const { total, counts, toMark, changed, entries, answers } = state.rows[section.dataset.row];
    const own = [...section.querySelectorAll("input, textarea")];
    const isHere = (name) => "totals" in main.dataset || own.some((field) => field.name === name);
    section.classList.toggle("spare", !counts);
    section.classList.toggle("waiting", counts && [...toMark, ...changed].some(isHere));
    section.querySelector("[data-total]").textContent = total;
    section.querySelector("[data-outdated]").hidden = (answers[question] ?? "") === section.dataset.answer;
    if (!changed.includes(question)) section.querySelector("[data-changed]")?.remove();
    for (const field of own.filter((each) => !isDirty(each))) {
      fill(field, field.type === "checkbox" ? [counts ? "yes" : "no"] : (entries[field.name] ?? []));
    }
  }
  const left = main.querySelectorAll(".waiting").length;
  document.getElementById("progress").textContent = left ? `${left} still to mark.` : "All marked.";
  notices = state.notices;
  document.getElementById("notices").hidden = !notices.length;
  document.querySelector("#notices span").textContent = notices.join(" ");
  showAlerts();
}

function fill(field, entries) {
  const text = entries.includes(textOf(field)) ? textOf(field) : (entries[0] ?? "");
  if (field.type === "checkbox") field.checked = text === "yes";
  else if (textOf(field) !== text) {
    field.value = text;
    if (field === document.activeElement) {
      field.select();
      if (document.hasFocus() && !seenBeforeChange.has(field)) seenBeforeChange.set(field, seen.get(field));
    }
  }
  saved.set(field, textOf(field));
  if (JSON.stringify(seen.get(field)) === JSON.stringify(entries)) return;
  seen.set(field, entries);
  const choice = field.closest("form").querySelector(`[data-choice="${field.name}"]`);
  const keep = (entry) => () => {
    field.value = entry;
    save(field, true);
  };
  choice?.replaceChildren(
    `Different entries were made for ${field.name}. Keep: `,
    ...entries.map((entry) => element("button", entry || "(blank)", keep(entry))),
  );
  choice?.toggleAttribute("hidden", entries.length < 2);
}

/** The marker has moved on by now, so what went wrong is listed where it stays in sight. */
function showAlerts() {
  const undecided = fields.filter((field) => seen.get(field)?.length > 1 && !unsaved.has(field));
  const problems = [...unsaved, ...undecided.map((field) => [field, `Different entries for ${field.name}: choose.`])];
  const items = problems.map(([field, problem]) => {
    const item = element("p", ` ${problem}`);
    item.prepend(element("button", nameOf(field), () => goTo(field.closest("section"))));
    return item;
  });
  const alerts = document.getElementById("alerts");
  if (alerts.textContent !== items.map((item) => item.textContent).join("")) alerts.replaceChildren(...items);
  alerts.hidden = !items.length;
}

async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await fetch(path, body && post).catch(() => null);
  if (!reply) throw new Error("Is `companion course mark` still running?");
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

/** `again` saves a field that has not changed, to confirm a mark or to choose among entries. */
function save(field, again = false) {
  const section = field.closest("section");
  const value = textOf(field);
  const isKnown = sending.has(field) ? value === sending.get(field) : !isDirty(field) && !unsaved.has(field);
  if (isKnown && !again) return;
  sending.set(field, value);
  // Entries that arrive while this one waits for its turn have not been seen.
  const before = again ? seen.get(field) : seenBeforeChange.get(field);
  queue = queue.then(async () => {
    const { row, answer } = section.dataset;
    try {
      const entry = { row: Number(row), column: field.name, value, answer, seen: before ?? seen.get(field) };
      const state = await ask("entry", entry);
      unsaved.delete(field);
      saved.set(field, value);
      // If the marker is typing in it again, `show` leaves it alone, and only this entry has been seen.
      seen.set(field, [value]);
      field.closest("form").querySelector(`[data-choice="${field.name}"]`)?.setAttribute("hidden", "");
      show(state);
    } catch (error) {
      unsaved.set(field, `Not saved: ${error.message}`);
      showAlerts();
    }
    if (sending.get(field) === value) sending.delete(field);
    field.ariaInvalid = String(unsaved.has(field));
    const problem = [...unsaved].find(([other]) => section.contains(other))?.[1];
    section.querySelector("output").textContent = problem ?? (seen.get(field).length > 1 ? "" : "Saved.");
  });
}

function refresh(path = "state", body = undefined) {
  queue = queue.then(() => ask(path, body).then(show, (error) => {
    document.getElementById("progress").textContent = `This page may be out of date: ${error.message}`;
  }));
  return queue;
}

async function keepLooking() {
  if (!document.hidden) await refresh();
  setTimeout(keepLooking, MILLISECONDS_BETWEEN_LOOKS);
}

function goTo(section) {
  const field = section?.querySelector(".mark");
  field?.focus({ preventScroll: true });
  field?.select();
  section?.scrollIntoView();
}

main.addEventListener("change", (event) => save(event.target));
main.addEventListener("focusout", (event) => seenBeforeChange.delete(event.target));
main.addEventListener("submit", (event) => event.preventDefault());
main.addEventListener("keydown", (event) => {
  const field = event.target;
  if (event.key !== "Enter" || event.isComposing || !fields.includes(field)) return;
  event.preventDefault();
  if (event.altKey) return field.matches("textarea") && document.execCommand("insertText", false, "\n");
  const section = field.closest("section");
  const place = sections.indexOf(section);
  const ahead = event.shiftKey ? sections.slice(0, place).reverse() : sections.slice(place + 1);
  const mark = section.querySelector(".mark");
  const confirms = !event.shiftKey && section.querySelector("[data-changed]") && seen.get(mark).length < 2;
  save(mark, Boolean(confirms));
  save(field);
  // Only a key moves the focus, and at once. A reply that moved it would send the next keys to the wrong student.
  const next = ahead.find((other) => !other.matches(".spare"));
  if (next) goTo(next);
  else document.getElementById("end").focus();
});
document.getElementById("end").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.shiftKey) goTo(sections.findLast((section) => !section.matches(".spare")));
});
document.querySelector("#notices button").addEventListener("click", () => refresh("dismiss", { notices }));
addEventListener("focus", () => refresh());
addEventListener("beforeunload", (event) => {
  if (fields.some(isDirty)) event.preventDefault();
});

show(JSON.parse(main.dataset.state));
const first = main.querySelector(".waiting") ?? sections[0];
goTo(first);
if (first === sections[0]) scrollTo(0, 0);
setTimeout(keepLooking, MILLISECONDS_BETWEEN_LOOKS);
