// A first call to copy, made out for this server's address.

import { notify } from "./actions.js";
import { byId, onClick, say } from "./dom.js";

// The examples name the variable, so that the key itself is never on screen.
export function showWelcome({ user, history }) {
  const url = new URL(".", location).href.slice(0, -1);
  const curl = [
    `curl '${url}/v1/ops/softmax'`,
    ...(user ? ['-H "Authorization: Bearer $GRADWIRE_KEY"'] : []),
    `-d '{"x": [0, 0], "grad_out": [1, 0]}'`,
  ];
  const python = [
    "import gradwire",
    `client = gradwire.Client("${url}")`,
    'inputs = {"x": [0.0, 0.0], "grad_out": [1.0, 0.0]}',
    'print(client.call("softmax", inputs))',
  ];
  say("curl", curl.join(" \\\n  "));
  say("python", python.join("\n"));
  byId("key-hint").hidden = !user;
  byId("welcome").open = !history.total.calls;
}

// navigator.clipboard does not exist on a page that another machine serves over plain HTTP.
onClick("copy", ({ copy: id }) => {
  getSelection().selectAllChildren(byId(id));
  if (document.execCommand("copy")) notify("Copied.", "good");
  else notify("The browser refused to copy. The text is selected, so you can copy it yourself.");
});
