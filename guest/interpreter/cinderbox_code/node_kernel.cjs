// The kernel of a JavaScript or TypeScript context. V8's inspector evaluates the cells, because its REPL mode allows
// `await` at the top and a second `let` of one name.
"use strict";

const fs = require("node:fs");
const inspector = require("node:inspector");
const modules = require("node:module");
const net = require("node:net");
const path = require("node:path");
const readline = require("node:readline");
const url = require("node:url");
const util = require("node:util");
const vm = require("node:vm");

const SHARED_MODULES = ["/usr/local/lib/node_modules", "/usr/lib/node_modules", "/usr/share/nodejs"];
const IMPORT = /(?<=^|;)([ \t]*)import\s+(?:([\w$*{}\s,]+?)\s*from\s*)?(["'][^"'\n]+["'])[ \t]*;?/gm;

const socket = new net.Socket({ fd: 3 });
const session = new inspector.Session();
/** Gives up the cell that is running. */
let abandon = () => {};

/** @param {object} report */
function send(report) {
  socket.write(`\n${JSON.stringify(report)}\n`);
}

/** @param {string} name */
function resolve(name) {
  return require.resolve(name, { paths: [process.cwd(), ...SHARED_MODULES] });
}

/** @param {string} name */
function load(name) {
  return import(modules.isBuiltin(name) ? name : url.pathToFileURL(resolve(name)).href);
}

/** @param {string} code */
function isScript(code) {
  try {
    return Boolean(new vm.Script(`async () => {${code}\n}`));
  } catch {
    return false;
  }
}

/** A cell is no module, so its imports become calls. @param {string} code */
function withoutImports(code) {
  const call = (_, indent, names = "", name) => {
    const [, first, all, listed] = /^([\w$]+)?\s*,?\s*(?:\*\s*as\s+([\w$]+))?(?:\{([^}]*)\})?$/.exec(names) ?? [];
    const fields = [first && `default: ${first}`, listed?.replace(/\s+as\s+/g, ": ")].filter(Boolean);
    const targets = [all, fields.length > 0 && `{${fields.join(", ")}}`].filter(Boolean);
    const loads = targets.map((target) => `var ${target} = await __import(${name});`);
    return indent + (loads.join(" ") || `void await __import(${name});`);
  };
  const script = isScript(code) ? code : code.replace(IMPORT, call);
  // A stray sign leaves a script whole only inside a string or a comment.
  const isText = (at) => isScript(`${script.slice(0, at)}@${script.slice(at)}`);
  return script.replace(/(?<![\w$.])import(?=\s*\()/g, (word, at) => (isText(at) ? word : "__import"));
}

/** @param {string} code */
function withoutTypes(code) {
  let typescript;
  try {
    typescript = require(resolve("typescript"));
  } catch {
    throw new Error("TypeScript needs the package `typescript`, which this sandbox lacks");
  }
  const compilerOptions = { target: "es2022", module: "esnext", preserveValueImports: true };
  return typescript.transpileModule(code, { compilerOptions }).outputText.replace(/^export \{\};\n/m, "");
}

/** The value that the inspector describes as `remote`. */
function valueOf(remote) {
  let value;
  globalThis.__receive = (received) => (value = received);
  session.post("Runtime.evaluate", { expression: "__receive" }, (_, { result }) => {
    const call = { objectId: result.objectId, functionDeclaration: "function (it) { this(it) }", arguments: [remote] };
    session.post("Runtime.callFunctionOn", call);
  });
  return value;
}

/** The cell's last value, in a list, since it may be a promise. @param {string} expression */
function evaluate(expression) {
  return new Promise((succeed, fail) => {
    abandon = () => fail(Object.assign(new Error("the code was interrupted"), { name: "Interrupted", stack: "" }));
    const settle = (error, { result, exceptionDetails } = {}) => {
      if (error) abandon();
      else if (exceptionDetails) fail(valueOf(exceptionDetails.exception));
      else succeed([valueOf(result)]);
    };
    const options = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    globalThis.__evaluate = () => session.post("Runtime.evaluate", options, (...reply) => setImmediate(settle, ...reply));
    // Only this call can break out of code that never yields.
    vm.runInThisContext("__evaluate()", { breakOnSigint: true });
  });
}

function describe(value) {
  const result = { is_main_result: true, text: typeof value === "string" ? value : util.inspect(value) };
  if (Array.isArray(value) || value?.constructor === Object) {
    try {
      result.json = JSON.parse(JSON.stringify(value));
    } catch {
      // It has a cycle or a BigInt, and its text will do.
    }
  }
  return result;
}

function describeError(error) {
  if (!util.types.isNativeError(error)) return { name: "Error", value: util.format(error), traceback: "" };
  const isOurs = (line) => /^\s+at .*(node:(inspector|vm|internal)|node_kernel|evalmachine)/.test(line);
  const lines = String(error.stack).split("\n");
  const traceback = lines.slice(0, lines.some(isOurs) ? lines.findIndex(isOurs) : undefined).join("\n");
  return { name: String(error.name), value: String(error.message), traceback };
}

/** @param {Record<string, string | null | undefined>} variables */
function setVariables(variables) {
  for (const [name, value] of Object.entries(variables)) {
    if (typeof value === "string") process.env[name] = value;
    else delete process.env[name];
  }
}

/** V8's own generator cannot be seeded again, so the guest's kernel takes its place. */
function reseed() {
  const [source, pool] = [fs.openSync("/dev/urandom"), new Uint32Array(1024)];
  let left = 0;
  Math.random = () => {
    if (left === 0) left = fs.readSync(source, pool) / 4;
    return (pool[--left] * 2 ** 21 + (pool[--left] >>> 11)) / 2 ** 53;
  };
}

async function run(cell) {
  setVariables(cell.changes);
  if (cell.reseeds) reseed();
  const earlier = Object.fromEntries(Object.keys(cell.env).map((name) => [name, process.env[name]]));
  setVariables(cell.env);
  try {
    const code = withoutImports(process.argv[2] === "typescript" ? withoutTypes(cell.code) : cell.code);
    globalThis.__begin = () => send({ began: cell.number });
    const [value] = await evaluate(`void __begin();${code}`);
    if (value !== undefined) send({ result: describe(value) });
  } catch (error) {
    send({ error: describeError(error) });
  }
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  setVariables(earlier);
  send({ done: cell.number });
}

session.connect();
globalThis.require = Object.assign((name) => require(resolve(name)), modules.createRequire(path.resolve("cell.js")));
globalThis.__import = load;
process.on("SIGINT", () => abandon());
// What a cell has left in the background must not end the context.
process.on("uncaughtException", (error) => console.error(error));
readline.createInterface({ input: socket }).on("line", (line) => run(JSON.parse(line))).on("close", () => process.exit());
