// Whatever the model or the user wrote enters the page as a text node, never as markup.
const $ = (id) => document.getElementById(id);
let messages = [];
let running = null;

function report(text, failed = false) {
  $("status").textContent = text;
  $("status").classList.toggle("failed", failed);
}

function add(parent, tag, className, text) {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

async function call(route, options = {}) {
  const headers = $("key").value ? { Authorization: `Bearer ${$("key").value}` } : {};
  const response = await fetch(`v1/${route}`, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error("Enter this server's API key above.");
  }
  throw new Error((await response.json()).error.message);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const events = (held + value).split("\n\n");
    held = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function send(text) {
  const chat = $("mode").value === "chat";
  const history = messages;
  const asked = { role: "user", content: text };
  const body = JSON.stringify({
    ...(chat ? { messages: [...history, asked] } : { prompt: text }),
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("limit").valueAsNumber || (chat ? null : 128),
    stream: true,
    stream_options: { include_usage: true },
  });
  const began = performance.now();
  const options = { method: "POST", body, signal: running.signal };
  const response = await call(chat ? "chat/completions" : "completions", options);

  $("text").value = "";
  const turn = add($("turns"), "p", chat ? "user" : "", chat ? text : "");
  if (!chat) add(turn, "span", "prompt", text);
  const answer = add(chat ? $("turns") : turn, chat ? "p" : "span", "answer", "");
  try {
    let cut = false;
    for await (const { choices: [choice], usage } of chunksOf(response)) {
      if (choice) {
        answer.append(choice.text ?? choice.delta.content ?? "");
        cut = choice.finish_reason === "length";
        $("turns").scrollTop = $("turns").scrollHeight;
      } else {
        const rate = Math.round((1000 * usage.completion_tokens) / (performance.now() - began));
        report(`${usage.completion_tokens} tokens, ${rate} a second${cut ? ", cut at the limit" : ""}`);
      }
    }
  } finally {
    history.push(asked, { role: "assistant", content: answer.textContent });
  }
}

function clear() {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
  report("");
}

async function showModel() {
  try {
    $("model").textContent = (await (await call("models")).json()).data[0].id;
    report("");
  } catch (error) {
    report(error.message, true);
  }
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  [$("send").hidden, $("stop").hidden] = [true, false];
  report("Answering…");
  try {
    await send($("text").value);
  } catch (error) {
    running.signal.aborted ? report("Stopped.") : report(error.message, true);
  }
  running = null;
  [$("send").hidden, $("stop").hidden] = [false, true];
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = $("mode").onchange = clear;
$("key").onchange = showModel;
showModel();
