// clients/conformance/README.md has the protocol.

import { createInterface } from "node:readline";

import * as ratelimit from "ratelimit-grpc-client";

interface Step {
  address: string;
  fail: "open" | "closed";
  call_timeout_ms: number;
  token?: string;
  call: "allow" | "check" | "take" | "wait" | "take_all";
  limiter: string;
  key?: string;
  n?: number;
  charges: { limiter: string; key?: string | null; n?: number }[];
  tier?: string;
  request_id?: string;
  timeout_ms?: number;
  cancel_after_ms?: number;
}

const ERRORS = Object.entries({
  unknown_limiter: ratelimit.UnknownLimiterError,
  invalid_request: ratelimit.InvalidRequestError,
  access_denied: ratelimit.AccessDeniedError,
  invalid_n: ratelimit.InvalidNError,
  exceeds_limit: ratelimit.ExceedsLimitError,
  wait_timeout: ratelimit.WaitTimeoutError,
  store: ratelimit.StoreError,
});

const clients = new Map<string, ratelimit.Client>();
let reported = 0;

function clientFor({ address, fail, call_timeout_ms: timeoutMs, token }: Step): ratelimit.Client {
  const place = JSON.stringify([address, fail, timeoutMs, token]);
  const client =
    clients.get(place) ??
    new ratelimit.Client(address, { fail, timeoutMs, token, onError: () => reported++ });
  clients.set(place, client);
  return client;
}

function common({ allowed, degraded, retryAfterMs }: ratelimit.Result | ratelimit.MultiResult): object {
  return { allowed, degraded, retry_after: retryAfterMs / 1000, reported };
}

async function call(step: Step, signal: AbortSignal | undefined): Promise<object> {
  const client = clientFor(step);
  const options = {
    n: step.n,
    tier: step.tier,
    requestId: step.request_id,
    timeoutMs: step.timeout_ms,
    signal,
  };
  if (step.call === "take_all") {
    const charges = step.charges.map((charge) => ({ key: null, ...charge }));
    const group = await client.takeAll(charges, options);
    return {
      ...common(group),
      results: group.results.map((one) => one.remaining),
      denied_by: group.deniedBy,
    };
  }
  const result = await (step.key === undefined
    ? client.limiter(step.limiter)[step.call](options)
    : client.keyed(step.limiter)[step.call](step.key, options));
  if (typeof result === "boolean") return { allowed: result };
  const { limit, remaining, resetAt } = result;
  return { ...common(result), limit, remaining, reset_at: resetAt ? resetAt.getTime() / 1000 : null };
}

async function answer(step: Step): Promise<object> {
  reported = 0;
  const signal = step.cancel_after_ms === undefined ? undefined : AbortSignal.timeout(step.cancel_after_ms);
  try {
    return await call(step, signal);
  } catch (error) {
    if (signal?.aborted && error === signal.reason) return { error: "cancelled" };
    const known = ERRORS.find(([, Kind]) => error instanceof Kind);
    if (!known) throw error;
    return { error: known[0] };
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await answer(JSON.parse(line) as Step)));
}
for (const client of clients.values()) client.close();
