// Waiting: ask with a ticket, which holds a place in the server's line, sleep, and ask again.

import { randomUUID } from "node:crypto";
import { inspect } from "node:util";

import { ExceedsLimitError, InvalidNError, InvalidRequestError, WaitTimeoutError } from "./errors.js";
import type { Answer, Gate, Question } from "./gate.js";
import { Ticket } from "./gen/ratelimit/v1/ticket.js";
import { durationOf } from "./requests.js";

/** A waiter that sleeps for longer loses its place. */
const LONGEST_SLEEP_MS = 900;

/** The deadline never cuts a take short, so a wait that times out was not charged. */
export async function wait(
  gate: Gate,
  question: Question,
  ask: (question: Question) => Promise<Answer>,
  timeoutMs: number,
  priority = 0,
): Promise<Answer> {
  if (!(Number.isInteger(priority) && Math.abs(priority) < 2 ** 31)) {
    throw new InvalidRequestError(`priority must be a 32-bit integer, not ${inspect(priority)}`);
  }
  if (question.charges.some(({ n }) => n === 0)) throw new InvalidNError("n must be positive");
  const began = performance.now();
  const deadline = began + timeoutMs;
  const ticket = Ticket.create({ id: randomUUID(), priority });
  let inLine = false;
  try {
    for (;;) {
      const answer = await ask({ ...question, ticket });
      const { allowed, degraded, retryAfterMs } = answer.group;
      inLine = retryAfterMs > 0 && !degraded;
      if (allowed) return answer;
      throwIfHopeless(answer, deadline - performance.now());
      const until = performance.now() + Math.min(Math.ceil(retryAfterMs), LONGEST_SLEEP_MS);
      await gate.connection.sleep(Math.min(until, deadline), question.options.signal);
      ticket.waited = durationOf(performance.now() - began);
    }
  } finally {
    if (inLine) gate.leaveLine({ ...question, ticket });
  }
}

function throwIfHopeless({ group, refusal }: Answer, leftMs: number): void {
  if (refusal) throw refusal;
  const never = group.results.find(({ reason }) => reason === "never");
  if (never)
    throw new ExceedsLimitError(`the cost is above the limit of ${never.limit}, so it can never fit`);
  const sure = group.results.filter(({ reason }) => reason !== "queue" && reason !== "concurrency");
  const pause = Math.ceil(Math.max(0, ...sure.map(({ retryAfterMs }) => retryAfterMs)));
  if (pause >= leftMs) {
    throw new WaitTimeoutError(
      `the limit has no room within the timeout${pause ? ` (none for ${pause} ms)` : ""}`,
    );
  }
}
