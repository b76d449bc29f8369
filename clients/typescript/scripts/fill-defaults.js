// ts-proto's encoders trust their types, so from plain JavaScript a field that is left out would be sent as
// the text "undefined". Its option `useOptionals` would cure that, but makes every field of a reply optional
// too. So each encoder first fills in the defaults.

import { readdirSync, readFileSync, writeFileSync } from "node:fs";

const ENCODER = /^ {2}encode\(\s*message: (\w+),[^{]*\{$/gm;

for (const name of readdirSync("src/gen", { recursive: true }).filter((name) => name.endsWith(".ts"))) {
  const code = readFileSync(`src/gen/${name}`, "utf8");
  writeFileSync(`src/gen/${name}`, code.replace(ENCODER, "$&\n    message = $1.fromPartial(message);"));
}
