export { byAddress, byForwarded, byHeader, type KeyFunction } from "./key-functions.js";
export { type MiddlewareOptions, rateLimit } from "./rate-limit.js";
