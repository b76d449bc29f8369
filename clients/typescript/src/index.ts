export { Client, type ClientOptions, type KeyedLimiter, type Limiter } from "./client.js";
export * from "./errors.js";
export type { Charge, CheckOptions, TakeAllOptions, TakeOptions, WaitOptions } from "./requests.js";
export type { MultiResult, Result } from "./results.js";
