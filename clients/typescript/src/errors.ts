/** The base of this package's errors. A denial is never one. */
export class RateLimitError extends Error {
  override name = "RateLimitError";
}

/** The server has no limiter of that name. */
export class UnknownLimiterError extends RateLimitError {
  override name = "UnknownLimiterError";
}

/** The client or the server refused the request as it stands. Nothing was charged. */
export class InvalidRequestError extends RateLimitError {
  override name = "InvalidRequestError";
}

/** The token is missing or wrong, or does not allow this call. */
export class AccessDeniedError extends RateLimitError {
  override name = "AccessDeniedError";
}

/** A wait was asked for zero units or fewer. */
export class InvalidNError extends RateLimitError {
  override name = "InvalidNError";
}

/** A wait was asked for more units than the limit can ever hold. */
export class ExceedsLimitError extends RateLimitError {
  override name = "ExceedsLimitError";
}

/** A wait could not end within its timeout. Nothing was charged. */
export class WaitTimeoutError extends RateLimitError {
  override name = "WaitTimeoutError";
}

/** The counts could not be read. */
export class StoreError extends RateLimitError {
  override name = "StoreError";
}

/** The server could not be reached, or did not answer in time. */
export class UnreachableError extends StoreError {
  override name = "UnreachableError";
}
