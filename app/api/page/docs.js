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

// Swagger UI's own filter looks only at tags, and all ops share one. This one looks at paths.
function opsFilter(tags, phrase) {
  const matches = (operation) => operation.get("path").includes(phrase.trim().toLowerCase());
  return tags
    .map((tag) => tag.update("operations", (operations) => operations.filter(matches)))
    .filter((tag) => tag.get("operations").size);
}

// Swagger UI would show a binary reply as text, and its Download button would save that text.
function offerAsFile(response) {
  const binary = /^application\/(?:x-|vnd\.).*?(\w+)$/.exec(response.headers["content-type"]);
  const suffix = binary && ({ stream: "arrows", file: "feather" }[binary[1]] ?? binary[1]);
  if (suffix) response.headers["content-disposition"] = `attachment; filename=result.${suffix}`;
  return response;
}

function plugin({ fn: { resolveSubtree } }) {
  // The resolver for OpenAPI 3.1 rebuilds the whole document whenever an op is opened, which
  // freezes the tab for seconds. The one for 3.0 does not, and our references suit both.
  const resolveQuickly = (spec, ...rest) => resolveSubtree({ ...spec, openapi: "3.0.3" }, ...rest);
  // The filter's placeholder says "Filter by tag", and no option changes it.
  const relabelled = (Filter, { React }) => (props) =>
    React.createElement(
      "div",
      { ref: (node) => node?.querySelector("input")?.setAttribute("placeholder", "Find an op or a route") },
      React.createElement(Filter, props),
    );
  return {
    fn: { opsFilter, resolveSubtree: resolveQuickly },
    statePlugins: { auth: { wrapActions } },
    wrapComponents: { FilterContainer: relabelled },
  };
}

window.ui = SwaggerUIBundle({
  url: "./openapi.json",
  dom_id: "#swagger-ui",
  deepLinking: true,
  tryItOutEnabled: true,
  syntaxHighlight: false,
  filter: true,
  defaultModelsExpandDepth: 0,
  responseInterceptor: offerAsFile,
  plugins: [plugin],
  onComplete() {
    if (storedKey()) ui.preauthorizeApiKey(SCHEME, storedKey());
  },
});

// A page that the Back button restores would still hold a key that has been forgotten since.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
