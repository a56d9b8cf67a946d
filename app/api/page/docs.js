// Starts Swagger UI. It shares its key with the status page, in both directions.

import { forgetKey, storedKey, storeKey } from "./api.js";

// The name of the security scheme in openapi.json.
const SCHEME = "key";

const wrapActions = {
  authorize: (authorize) => (schemes) => {
    storeKey(schemes[SCHEME].value);
    return authorize(schemes);
  },
  logout: (logout) => (schemes) => {
    forgetKey();
    return logout(schemes);
  },
};

// Swagger UI's own filter looks only at tags, and all ops share one. This one looks for the
// phrase in the paths, and a whole path matches only itself.
function opsFilter(tags, phrase) {
  const text = phrase.trim().toLowerCase();
  const whole = tags.some((tag) => tag.get("operations").some((each) => each.get("path") === text));
  const matches = (each) => (whole ? each.get("path") === text : each.get("path").includes(text));
  return tags
    .map((tag) => tag.update("operations", (operations) => operations.filter(matches)))
    .filter((tag) => tag.get("operations").size);
}

function plugin({ fn: { resolveSubtree } }) {
  // The resolver for OpenAPI 3.1 rebuilds the whole document whenever an op is opened, which
  // freezes the tab for seconds. The one for 3.0 does not, and our references suit both.
  const resolveQuickly = (spec, ...rest) => resolveSubtree({ ...spec, openapi: "3.0.3" }, ...rest);
  return { fn: { opsFilter, resolveSubtree: resolveQuickly }, statePlugins: { auth: { wrapActions } } };
}

window.ui = SwaggerUIBundle({
  url: "./openapi.json",
  dom_id: "#swagger-ui",
  deepLinking: true,
  tryItOutEnabled: true,
  syntaxHighlight: false,
  filter: true,
  defaultModelsExpandDepth: 0,
  plugins: [plugin],
  onComplete: () => storedKey() && ui.preauthorizeApiKey(SCHEME, storedKey()),
});

// A page that the Back button restores would still hold a key that has been forgotten since.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
