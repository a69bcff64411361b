// Saves each field as it is left, in order, and moves between students by keyboard.
"use strict";

const main = document.querySelector("main");
const { question } = main.dataset;
const sections = [...main.querySelectorAll("section[data-row]")];
const fields = [...main.querySelectorAll("input, textarea")];
const textOf = (field) => (field.type === "checkbox" ? (field.checked ? "yes" : "no") : field.value);
const saved = new Map();
let queue = Promise.resolve();

function show(rows) {
  for (const section of sections) {
    const { total, counts, toMark, changed } = rows[section.dataset.row];
    const waiting = [...toMark, ...changed].some((name) => name === question || "totals" in main.dataset);
    section.classList.toggle("spare", !counts);
    section.classList.toggle("waiting", counts && waiting);
    section.querySelector("[data-total]").textContent = total;
    if (!changed.includes(question)) section.querySelector("[data-changed]")?.remove();
    const box = section.querySelector("[type=checkbox]");
    if (box) {
      box.checked = counts;
      saved.set(box, textOf(box));
    }
  }
  const left = main.querySelectorAll(".waiting").length;
  document.getElementById("progress").textContent = left ? `${left} still to mark.` : "All marked.";
}

/** Resolves to whether the field is safely stored. `again` confirms a mark whose answer has changed. */
function save(field, again = false) {
  const section = field.closest("section");
  const status = section.querySelector("output");
  const value = textOf(field);
  queue = queue.then(async () => {
    if (saved.get(field) === value && !again && field.ariaInvalid !== "true") return true;
    const entry = { row: Number(section.dataset.row), column: field.name, value, answer: section.dataset.answer };
    let problem = "Not saved: is `companion course mark` still running?";
    try {
      const headers = { "Content-Type": "application/json" };
      const reply = await fetch("entry", { method: "POST", headers, body: JSON.stringify(entry) });
      if (!reply.ok) throw new Error((problem = await reply.text()));
      const { rows, notices } = await reply.json();
      saved.set(field, value);
      show(rows);
      Object.assign(document.getElementById("notices"), { textContent: notices.join(" "), hidden: !notices.length });
      problem = "";
    } catch {}
    field.ariaInvalid = String(Boolean(problem));
    if (problem || !section.querySelector("[aria-invalid=true]")) status.textContent = problem || "Saved.";
    return !problem;
  });
  return queue;
}

function goTo(section) {
  const field = section?.querySelector(".mark");
  field?.focus({ preventScroll: true });
  field?.select();
  section?.scrollIntoView();
}

main.addEventListener("change", (event) => save(event.target));
main.addEventListener("submit", (event) => event.preventDefault());
main.addEventListener("keydown", async (event) => {
  const field = event.target;
  if (event.key !== "Enter" || event.isComposing || !fields.includes(field)) return;
  event.preventDefault();
  if (event.altKey) return field.matches("textarea") && document.execCommand("insertText", false, "\n");
  const section = field.closest("section");
  const place = sections.indexOf(section);
  const ahead = event.shiftKey ? sections.slice(0, place).reverse() : sections.slice(place + 1);
  const mark = section.querySelector(".mark");
  const stored = [save(mark, !event.shiftKey && Boolean(section.querySelector("[data-changed]"))), save(field)];
  // At once, so that the next keys reach the next student however slow the disk is.
  goTo(ahead.find((other) => !other.matches(".spare")));
  if ((await Promise.all(stored)).includes(false)) goTo(section);
});
addEventListener("beforeunload", (event) => {
  if (fields.some((field) => saved.get(field) !== textOf(field))) event.preventDefault();
});

for (const field of fields) saved.set(field, textOf(field));
show(JSON.parse(main.dataset.state));
const first = main.querySelector(".waiting") ?? sections[0];
if (first === sections[0]) first.querySelector(".mark").focus({ preventScroll: true });
else goTo(first);
