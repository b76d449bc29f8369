// Two changes to ts-proto's stubs. Its option `useOptionals` would bring both, but makes the first release's
// fields optional too, which breaks the build of code that reads a reply.

import { readdirSync, readFileSync, writeFileSync } from "node:fs";

// An encoder trusts its types, so from plain JavaScript a field that is left out would be sent as the text
// "undefined". So each first fills in the defaults.
const ENCODER = /^ {2}encode\(\s*message: (\w+),[^{]*\{$/gm;

// A field that a message gains is optional, so that code which writes that message out still compiles.
const LATER_FIELD = /^ {2}(ticket|reason|deniedBy|terms):/gm;

for (const name of readdirSync("src/gen", { recursive: true }).filter((name) => name.endsWith(".ts"))) {
  const code = readFileSync(`src/gen/${name}`, "utf8")
    .replace(ENCODER, "$&\n    message = $1.fromPartial(message);")
    .replace(LATER_FIELD, "  $1?:");
  // The compiler cannot see that the defaults are filled in. The stubs' types still bind their callers.
  writeFileSync(`src/gen/${name}`, `// @ts-nocheck\n${code}`);
}
