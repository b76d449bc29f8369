import { Connection, type ConnectionOptions, type StubClass } from "./connection.js";
import { Gate } from "./gate.js";
import { checkedFail, type ErrorHandler, type Fail, reporter } from "./policy.js";
import {
  type Charge,
  checkedText,
  type CheckOptions,
  type TakeAllOptions,
  type TakeOptions,
  type WaitOptions,
} from "./requests.js";
import type { MultiResult, Result } from "./results.js";

interface FailOption {
  /** The answer when the server cannot be asked. A client's is "open" by default. */
  fail?: Fail | undefined;
}

export interface ClientOptions extends ConnectionOptions, FailOption {
  /** Called whenever `fail` answers. By default, a warning is logged at most once in 10 s. */
  onError?: ErrorHandler | undefined;
}

/** A limiter's one shared state, separate from every key. */
export interface Limiter {
  /** Takes, and says only whether that was allowed. */
  allow(options?: TakeOptions): Promise<boolean>;
  /** Says whether a take would be allowed, and charges nothing. */
  check(options?: CheckOptions): Promise<Result>;
  /** Charges `n` units if they all fit, and nothing otherwise. */
  take(options?: TakeOptions): Promise<Result>;
  /** Takes as soon as there is room. */
  wait(options?: WaitOptions): Promise<Result>;
}

/** The calls of {@link Limiter}, with a limit for each key. */
export interface KeyedLimiter {
  allow(key: string, options?: TakeOptions): Promise<boolean>;
  check(key: string, options?: CheckOptions): Promise<Result>;
  take(key: string, options?: TakeOptions): Promise<Result>;
  wait(key: string, options?: WaitOptions): Promise<Result>;
}

/** A connection to a server. Make one and keep it: it connects on the first call, and reconnects. */
export class Client {
  readonly #fail: Fail;
  readonly #connection: Connection;
  readonly #gate: Gate;

  /** `address` is `HOST:PORT`, `dns:///HOST:PORT` or `unix:PATH`. A bad argument throws a TypeError. */
  constructor(address: string, options: ClientOptions = {}) {
    const report = reporter(options.onError);
    this.#fail = checkedFail(options.fail ?? "open");
    this.#connection = new Connection(address, options);
    this.#gate = new Gate(this.#connection, report);
  }

  /** The limiter's one shared state. */
  limiter(name: string, options: FailOption = {}): Limiter {
    return this.#state(name, null, this.#failOf(options));
  }

  /** The limiter, with a limit for each key. */
  keyed(name: string, options: FailOption = {}): KeyedLimiter {
    const fail = this.#failOf(options);
    // Checked here, because further down a null key means the shared state.
    const state = (key: string) => this.#state(name, checkedText("a key", key), fail);
    return {
      allow: async (key, options) => state(key).allow(options),
      check: async (key, options) => state(key).check(options),
      take: async (key, options) => state(key).take(options),
      wait: async (key, options) => state(key).wait(options),
    };
  }

  /** Charges every limit if all have room, and none otherwise. */
  async takeAll(charges: readonly Charge[], options: TakeAllOptions & FailOption = {}): Promise<MultiResult> {
    return this.#gate.takeAll(charges, this.#failOf(options), options);
  }

  /** A generated service client on this client's channel, with its token and, by default, its deadline. */
  stub<Stub>(Service: StubClass<Stub>): Stub {
    return this.#connection.stub(Service);
  }

  /** Calls and waits that are under way reject, as do later ones. */
  close(): void {
    this.#connection.close();
  }

  #failOf({ fail = this.#fail }: FailOption): Fail {
    return checkedFail(fail);
  }

  #state(limiter: string, key: string | null, fail: Fail): Limiter {
    const charge = ({ n }: CheckOptions) => ({ limiter, key, n });
    const take = async (options: TakeOptions = {}) =>
      this.#gate.decide("take", charge(options), fail, options);
    return {
      allow: async (options) => (await take(options)).allowed,
      check: async (options = {}) => this.#gate.decide("check", charge(options), fail, options),
      take,
      wait: async (options = {}) => this.#gate.wait(charge(options), fail, options),
    };
  }
}
