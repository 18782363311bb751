// The app's drop zone. Gradio runs this as the body of a function, with `element` and `trigger`.
// A file may land anywhere on the page. Gradio's own zone takes no other file once one has failed.
const limit = Number(element.querySelector("[data-megabytes]").dataset.megabytes);
const [input, list, status] = ["input", ".up-files", "[role=alert]"].map((each) => element.querySelector(each));
let newest = 0;

async function send(file) {
  if (file.size > limit * 2 ** 20) throw Error(`is over ${limit} MB. Use a smaller one, or raise --max-upload.`);
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw Error("is a folder, or cannot be read. Drop the files that are in it.");
  });
  const body = new FormData();
  body.append("files", file);
  const response = await fetch("/gradio_api/upload", { method: "POST", body }).catch(() => null);
  if (!response?.ok) throw Error("could not be uploaded. Check that the app is still running.");
  return (await response.json())[0];
}

async function choose(file, button) {
  const turn = ++newest;
  status.textContent = `Uploading ${file.name}`;
  const [path, problem] = await send(file).then((path) => [path, ""], (error) => ["", `${file.name} ${error.message}`]);
  if (turn !== newest) return;
  status.textContent = problem;
  for (const each of list.children) each.ariaPressed = each === button;
  element.querySelector(".up-zone").dataset.upload = path;
  trigger("upload");
}

function take(files) {
  if (!files.length) return;
  const buttons = files.map((file) => {
    const button = Object.assign(document.createElement("button"), { textContent: file.name });
    button.onclick = () => choose(file, button);
    return button;
  });
  list.replaceChildren(...(files.length > 1 ? buttons : []));
  choose(files[0], buttons[0]);
}

input.onchange = () => {
  take([...input.files]);
  input.value = "";
};
for (const kind of ["dragover", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (kind === "drop") take([...event.dataTransfer.files]);
  });
}
