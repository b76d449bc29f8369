// Decisions: ask the server, let the policy answer if that fails, and wait by asking again.

import { inspect } from "node:util";

import type { Connection, Rpc } from "./connection.js";
import {
  ExceedsLimitError,
  InvalidNError,
  InvalidRequestError,
  RateLimitError,
  StoreError,
  WaitTimeoutError,
} from "./errors.js";
import { KeyedResultLimiterServiceClient } from "./gen/ratelimit/v1/keyed_result_limiter_service.js";
import { MultiServiceClient } from "./gen/ratelimit/v1/multi_service.js";
import type * as wire from "./gen/ratelimit/v1/result.js";
import { ResultLimiterServiceClient } from "./gen/ratelimit/v1/result_limiter_service.js";
import { blindVerdict, type Fail } from "./policy.js";
import { type Charge, costOf, costsOf, type TakeAllOptions, termsOf, type WaitOptions } from "./requests.js";
import { type MultiResult, multiResultOf, type Result, resultOf } from "./results.js";

export class Gate {
  readonly #connection: Connection;
  readonly #report: (error: StoreError) => void;
  readonly #keyed: KeyedResultLimiterServiceClient;
  readonly #shared: ResultLimiterServiceClient;
  readonly #multi: MultiServiceClient;

  constructor(connection: Connection, report: (error: StoreError) => void) {
    this.#connection = connection;
    this.#report = report;
    this.#keyed = connection.stub(KeyedResultLimiterServiceClient);
    this.#shared = connection.stub(ResultLimiterServiceClient);
    this.#multi = connection.stub(MultiServiceClient);
  }

  async decide(verb: "check" | "take", charge: Charge, fail: Fail, options: TakeAllOptions): Promise<Result> {
    return resultOf((await this.#verdict(verb, charge, fail, options)).verdict);
  }

  async takeAll(group: readonly Charge[], fail: Fail, options: TakeAllOptions): Promise<MultiResult> {
    const charges = costsOf(group);
    const request = { charges, ...termsOf(options) };
    const reply = await this.#ask<{ results: wire.Result[] }>(
      (done) => this.#multi.take(request, done),
      options.signal,
    );
    const verdicts =
      reply instanceof StoreError ? charges.map(({ n }) => blindVerdict(fail, n)) : reply.results;
    if (verdicts.length !== charges.length) throw new RateLimitError("the server's reply lacks a result");
    return multiResultOf(
      charges.map(({ limiter }) => limiter),
      verdicts,
    );
  }

  async wait(charge: Charge, fail: Fail, options: WaitOptions): Promise<Result> {
    const { timeoutMs = Infinity, signal } = options;
    if (!(typeof timeoutMs === "number" && timeoutMs >= 0)) {
      throw new InvalidRequestError(`timeoutMs must be 0 or more, not ${inspect(timeoutMs)}`);
    }
    if (costOf(charge).n === 0) throw new InvalidNError(`n must be positive, not ${String(charge.n)}`);
    // The deadline never cuts a take short, so a wait that times out was not charged.
    const deadline = performance.now() + timeoutMs;
    for (;;) {
      const { verdict, outage } = await this.#verdict("take", charge, fail, options);
      const result = resultOf(verdict);
      if (result.allowed) return result;
      if (verdict.failedClosed) throw outage ?? new StoreError("the server could not ask its store");
      if (result.retryAfterMs === 0) {
        throw new ExceedsLimitError(`the cost is above the limit of ${result.limit}, so it can never fit`);
      }
      const pause = Math.ceil(result.retryAfterMs);
      const until = performance.now() + pause;
      if (until > deadline) {
        throw new WaitTimeoutError(`the limit has no room within the timeout (none for ${pause} ms)`);
      }
      await this.#connection.sleep(until, signal);
    }
  }

  async #verdict(
    verb: "check" | "take",
    charge: Charge,
    fail: Fail,
    options: TakeAllOptions,
  ): Promise<{ verdict: wire.Result; outage?: StoreError }> {
    const { key, ...request } = { ...costOf(charge), ...termsOf(options) };
    const reply = await this.#ask<{ result?: wire.Result }>(
      (done) =>
        key === undefined ? this.#shared[verb](request, done) : this.#keyed[verb]({ ...request, key }, done),
      options.signal,
    );
    if (reply instanceof StoreError) return { verdict: blindVerdict(fail, request.n), outage: reply };
    if (!reply.result) throw new RateLimitError("the server's reply lacks a result");
    return { verdict: reply.result };
  }

  /** An outage is reported and returned. A mistake, or the caller's own abort, is thrown. */
  async #ask<Reply>(rpc: Rpc<Reply>, signal: AbortSignal | undefined): Promise<Reply | StoreError> {
    try {
      return await this.#connection.call(rpc, signal);
    } catch (error) {
      // An abort's reason can be anything, even the StoreError of another call.
      if (signal?.aborted || !(error instanceof StoreError)) throw error;
      this.#report(error);
      return error;
    }
  }
}
