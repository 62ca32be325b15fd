// Fails if modules of one crate import each other in a circle.
//
// An import counts as an edge between the two sibling modules that contain its ends. A module may use the items that its
// parent defines. An item that the parent only imports is followed to where it is defined.

import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";

/** The names of a module or an item, starting with its crate's folder. */
type Path = string[];

const TEST_MODULE = /^#\[cfg\(test\)\]\nmod \w+ \{[^]*?^\}/gm;
const COMMENT = /^\s*\/\/.*$/gm;
const USE = /^\s*(?:pub(?:\(\w+\))? )?use ([^;]+);/gm;
const INLINE_PATH = /\b(?:crate|super)(?:::\w+)+/g;

/** Turns `a::{b, c::{self, d as e}}` into the paths `a::b`, `a::c` and `a::c::d`. */
function expand(tree: string): Path[] {
  let flat = tree.replace(/ as \w+/g, "").replace(/\s/g, "");
  while (flat.includes("{")) {
    flat = flat.replace(/([\w:]*)\{([^{}]*)\}/, (_all, prefix: string, names: string) =>
      names.split(",").filter(Boolean).map((name) => prefix + name).join(","),
    );
  }
  return flat.split(",").filter(Boolean).map((path) => path.split("::").filter((name) => name !== "self"));
}

/** The paths that each module imports or spells out, by the module's own path. */
function readModules(): Map<string, Path[]> {
  const files = execFileSync("git", ["ls-files", "*/src/*.rs"], { encoding: "utf8" }).trim().split("\n");
  const entries = files.filter((file) => !file.endsWith("/tests.rs")).map((file): [string, Path[]] => {
    const [crate = "", rest = ""] = file.split("/src/");
    const names = rest.replace(/(^lib|^main|\/mod)?\.rs$/, "").split("/").filter(Boolean);
    const code = readFileSync(file, "utf8").replace(TEST_MODULE, "").replace(COMMENT, "");
    const imported = [...code.matchAll(USE)].flatMap(([, tree = ""]) => expand(tree));
    const inline = [...code.replace(USE, "").matchAll(INLINE_PATH)].map(([path]) => path.split("::"));
    return [[crate, ...names].join("::"), [...imported, ...inline]];
  });
  return new Map(entries);
}

const modules = readModules();

/** The module that defines what `path` names when it is written in the module `from`. Undefined for another crate's. */
function resolve(from: Path, path: Path): Path | undefined {
  let module = from;
  for (const [index, name] of path.entries()) {
    if (name === "crate") module = from.slice(0, 1);
    else if (name === "super") module = module.slice(0, -1);
    else if (modules.has([...module, name].join("::"))) module = [...module, name];
    else if (index === 0) return undefined;
    else {
      const origin = modules.get(module.join("::"))?.find((other) => other.at(-1) === name && other !== path);
      return origin ? resolve(module, origin) : module;
    }
  }
  return module;
}

/** For each module, the siblings that it imports, each with a place where it does. */
function siblingImports(): Map<string, Map<string, string>> {
  const edges = new Map<string, Map<string, string>>();
  for (const [name, paths] of modules) {
    const from = name.split("::");
    for (const path of paths) {
      const to = resolve(from, path) ?? [];
      const fork = from.findIndex((part, depth) => part !== to[depth]);
      if (fork < 0 || fork >= to.length) continue;
      const [source, target] = [from, to].map((module) => module.slice(0, fork + 1).join("::")) as [string, string];
      edges.set(source, (edges.get(source) ?? new Map<string, string>()).set(target, `${name} uses ${path.join("::")}`));
    }
  }
  return edges;
}

const edges = siblingImports();
const visited = new Set<string>();

function reportCircles(trail: string[], reasons: string[]): void {
  for (const [next, reason] of edges.get(trail.at(-1) ?? "") ?? []) {
    if (trail.includes(next)) {
      console.error(["These imports form a circle:", ...reasons.slice(trail.indexOf(next)), reason].join("\n  "));
      process.exitCode = 1;
    } else if (!visited.has(next)) {
      visited.add(next);
      reportCircles([...trail, next], [...reasons, reason]);
    }
  }
}

for (const module of edges.keys()) {
  if (visited.has(module)) continue;
  visited.add(module);
  reportCircles([module], []);
}
