import type { IncomingMessage, ServerResponse } from "node:http";
import { inspect } from "node:util";

import type { Client } from "../client.js";
import { buildKey, isKey } from "../keys.js";
import type { Result } from "../results.js";
import { HEADER_STYLES, type HeaderStyle, writeHeaders } from "./headers.js";
import { byAddress, byForwarded, byHeader } from "./key-functions.js";

type Hook<Request, T> = (request: Request) => T | Promise<T>;

export interface MiddlewareOptions<Request, Response> {
  /** Whose budget is charged, as any text or number. Requests without one share a budget. `byAddress` by default. */
  key?: Hook<Request, string | number | bigint | null | undefined> | undefined;
  /** The units to charge. A request that costs 0 is not limited. */
  cost?: Hook<Request, number> | undefined;
  /** One of the limiter's tiers. */
  tier?: Hook<Request, string | null | undefined> | undefined;
  /** Answers a denied request, whose headers are set already. A 429 by default. */
  denial?: ((request: Request, response: Response, result: Result) => unknown) | undefined;
  /** `X-RateLimit-*` by default. A denial has `Retry-After` under each. */
  headers?: HeaderStyle | undefined;
}

function tooManyRequests(_: IncomingMessage, response: ServerResponse): void {
  response.writeHead(429, { "Content-Type": "text/plain; charset=utf-8" }).end("Too Many Requests\n");
}

function textOf(given: unknown): string {
  if (typeof given === "string" || typeof given === "number" || typeof given === "bigint")
    return String(given);
  // A client can send any JSON, or a query's array, and vary its text. So all of those share a budget.
  const kind: unknown = Object.getPrototypeOf(given ?? {});
  if ([null, Object.prototype, Array.prototype, Boolean.prototype].includes(kind as never)) return "";
  // Anything else, such as a database's id, is the app's own, and sharing would lump all its users together.
  throw new TypeError("ratelimit: a key function must return text or a number, not an instance of a class");
}

function keyOf({ method, headers }: IncomingMessage, given: unknown): string {
  const plain = textOf(given);
  // A valid key stays as it is, so that its owner can reset or override it by that name.
  const key = isKey(plain) ? plain : buildKey(plain);
  // A browser sends preflights unasked, so they count apart.
  const isPreflight = method === "OPTIONS" && headers.origin && headers["access-control-request-method"];
  return isPreflight ? buildKey("CORS preflight", key) : key;
}

/**
 * Middleware for Express and Connect, which charges each request to the limiter of that name. In an outage
 * the client's `fail` answers. A mistake, such as an unknown limiter, goes to `next`.
 */
export function rateLimit<Request extends IncomingMessage, Response extends ServerResponse>(
  client: Client,
  limiter: string,
  options: MiddlewareOptions<Request, Response> = {},
): (request: Request, response: Response, next: (error?: unknown) => void) => void {
  const {
    key = byAddress,
    cost = () => 1,
    tier = () => undefined,
    denial = tooManyRequests,
    headers = "x",
  } = options;
  for (const [name, hook] of Object.entries<unknown>({ key, cost, tier, denial })) {
    if (typeof hook !== "function" || hook === byHeader || hook === byForwarded) {
      throw new TypeError(`ratelimit: ${name} must be a function of the request, not ${inspect(hook)}`);
    }
  }
  if (!HEADER_STYLES.includes(headers)) {
    throw new TypeError(`ratelimit: headers must be "x", "ietf", "both" or null, not ${inspect(headers)}`);
  }
  const keyed = client.keyed(limiter);

  async function admit(request: Request, response: Response): Promise<boolean> {
    const n = await cost(request);
    if (n === 0) return true;
    const result = await keyed.take(keyOf(request, await key(request)), {
      n,
      tier: (await tier(request)) || undefined,
    });
    writeHeaders(response, headers, limiter, result);
    if (!result.allowed) await denial(request, response, result);
    return result.allowed;
  }

  return (request, response, next) => {
    admit(request, response).then((allowed) => {
      if (allowed) next();
    }, next);
  };
}
