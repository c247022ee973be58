// Bundles render.js, since Grafana's libraries are made for a bundler, and runs it in a page with no browser.
const path = require("path");
const esbuild = require("esbuild");
const { JSDOM } = require("jsdom");

const [bundle] = process.argv.slice(2);
const withExtension = {
  name: "with-extension",
  setup: (build) =>
    build.onResolve({ filter: /^@grafana\/schema\/dist\/.*\.gen$/ }, (wanted) =>
      build.resolve(`${wanted.path}.js`, { kind: wanted.kind, resolveDir: wanted.resolveDir }),
    ),
};

async function main() {
  await esbuild.build({
    entryPoints: [path.join(__dirname, "render.js")],
    outfile: bundle,
    bundle: true,
    platform: "node",
    nodePaths: [process.env.NODE_PATH],
    loader: { ".css": "empty" },
    plugins: [withExtension],
    logLevel: "error",
  });
  const { window } = new JSDOM("", { url: "http://localhost:3000", pretendToBeVisual: true });
  window.matchMedia = () => ({ matches: false, addEventListener() {} });
  window.IntersectionObserver = class {};
  const missing = Object.getOwnPropertyNames(window).filter((each) => !(each in globalThis));
  for (const name of [...missing, "CustomEvent"]) {
    Object.defineProperty(globalThis, name, { get: () => window[name], configurable: true });
  }
  const request = JSON.parse(require("fs").readFileSync(0, "utf8"));
  const shown = await require(bundle).render(request);
  process.stdout.write(`${JSON.stringify(shown)}\n`, () => process.exit(0));
}

main();
