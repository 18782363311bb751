// The page on which to try a model. It keeps the file, and sends it with each call that is about it.
import { $, call, make, percent, row } from "./page.js";

const OPEN_SCORES = 20; // The scores after these are folded away.
const { name, megabytes, tabs } = await call("state");
let file = null;

// By action, the elements that show its reply.

const paragraph = (text, className = "text") => make("p", { className }, text);
const figure = ({ url = "data:,", alt, caption }) =>
  make("figure", {}, make("img", { src: url, alt }), make("figcaption", {}, caption));
const sentence = ({ text }) => [paragraph(text)];
const hits = ({ figures }) => [make("div", { className: "hits" }, ...figures.map(figure))];
const views = {
  caption: sentence,
  answer: sentence,
  find: hits,
  like: hits,
  preview: (reply) => [figure(reply)],
  chat: ({ shown }) => shown.map((text, at) => paragraph(text, at % 2 ? "text" : "text said")),
  classify({ scores }) {
    const lines = scores.map(([label, value]) =>
      make("div", { className: "score" }, make("span", {}, label), make("progress", { value }), percent(value, 1)),
    );
    const rest = lines.splice(OPEN_SCORES);
    return [...lines, make("details", { hidden: !rest.length }, make("summary", {}, `${rest.length} more`), ...rest)];
  },
  extract({ rows, doubtful }) {
    const lines = rows.map(([field, value, sure]) =>
      Object.assign(row("td", [field, value, percent(sure)]), { className: sure < doubtful ? "doubtful" : "" }),
    );
    return [make("table", {}, row("th", ["Field", "Value", "Confidence"]), ...lines)];
  },
};

// An output shows the reply to its newest call, and none once it has been cleared. Returns whether that came.
async function ask(output, action, values) {
  const own = { key: JSON.stringify([action, values]) };
  if (output.waiting && (action === "chat" || output.waiting.key === own.key)) return false;
  if (!output.waiting) output.append(make("progress", { ariaLabel: "Working" }));
  output.waiting = own;
  const sent = action === "find" ? null : file;
  const reply = await call(action, { ...values, file: sent?.name }, sent ?? "").catch((error) => ({ error }));
  if (output.waiting !== own) return false;
  Object.assign(output, { waiting: null, turns: reply.turns ?? output.turns });
  const notes = (reply.notes ?? []).map((note) => paragraph(note, "note"));
  output.replaceChildren(...(reply.error ? [problem(reply.error.message)] : views[action](reply)), ...notes);
  return !reply.error;
}

const problem = (message) => make("p", { role: "alert" }, message);
const clear = (output) => Object.assign(output, { waiting: null, turns: null }).replaceChildren();

// The file. It may land anywhere on the page.

async function choose(chosen, button) {
  file = chosen.size > megabytes * 2 ** 20 ? null : chosen;
  document.querySelectorAll("output").forEach(clear);
  for (const each of $("files").children) each.ariaPressed = each === button;
  const refuse = (why) => $("preview").replaceChildren(problem(`${chosen.name} ${why}`));
  if (!file) return refuse(`is over ${megabytes} MB. Use a smaller one, or raise --max-upload.`);
  // A browser refuses to send a file that has been moved or edited since, so the page keeps a copy.
  const copy = await chosen.arrayBuffer().then((bytes) => new File([bytes], chosen.name), () => null);
  if (file !== chosen) return;
  file = copy;
  if (file) ask($("preview"), "preview", {});
  else refuse("is a folder, or cannot be read. Drop the files that are in it.");
}

function take(files) {
  const buttons = files.map((each, at) => make("button", { onclick: () => choose(each, buttons[at]) }, each.name));
  $("files").replaceChildren(...(files.length > 1 ? buttons : []));
  buttons[0]?.click();
}

$("chooser").onchange = () => {
  take([...$("chooser").files]);
  $("chooser").value = "";
};
document.ondragover = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") take([...event.dataTransfer.files]);
};

// The tabs.

function open(title) {
  for (const form of document.forms) form.hidden = form.name !== title;
  for (const button of $("tabs").children) button.ariaSelected = button.textContent === title;
}

function prepare(form, { note, tasks, taught }) {
  const output = form.querySelector("output"), box = form.elements.text;
  const options = [["", "The default for the file"], ...tasks].map(([value, text]) => new Option(text, value));
  const task = make("select", { onchange: () => clear(output) }, ...options);
  if (tasks.length > 1 && form.name !== "Search") form.prepend(make("label", {}, "Trained task", task));
  if (note) form.prepend(paragraph(note, "note"));
  if (taught && ["Classify", "Fields"].includes(form.name)) box.placeholder = "Leave empty for what the model was taught";
  form.onclick = (event) => void (event.detail > 1 && event.target.matches("button") && event.preventDefault());
  form.onsubmit = async (event) => {
    event.preventDefault();
    const values = { text: box.value, task: task.value, turns: output.turns ?? [] };
    const isAnswered = await ask(output, event.submitter.value, values);
    if (isAnswered && form.name === "Chat" && box.value === values.text) box.value = "";
  };
}

$("name").textContent = name;
$("limit").textContent = `Up to ${megabytes} MB each`;
$("anew").onclick = () => clear($("dialogue"));
document.forms.Chat.elements.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("send").click();
};
if (!tabs.Caption.follows) $("prompt").hidden = true;
for (const [title, tab] of Object.entries(tabs)) {
  $("tabs").append(make("button", { role: "tab", disabled: Boolean(tab.refusal), onclick: () => open(title) }, title));
  if (tab.refusal) $("refusals").append(paragraph(`${title}: ${tab.refusal}`, "note"));
  else prepare(document.forms[title], tab);
}
$("refusals").hidden = !$("refusals").querySelector("p");
open(Object.keys(tabs).filter((title) => !tabs[title].refusal).sort((a, b) => tabs[b].rank - tabs[a].rank)[0]);
$("trial").hidden = false;
